//! Convolutions as a gather and a matrix product.
//!
//! candle's own give a wrong kernel gradient for a batch in one dimension, and fail for some strides in two.

use candle_core::{Result, Tensor, bail};
use candle_nn::{Conv1dConfig, Conv2dConfig};

use super::linear::linear;

/// Convolves `x`, of `[batch, in, length]`, with `weight`, of `[out, in / groups, kernel]`.
pub fn conv1d(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, config: &Conv1dConfig) -> Result<Tensor> {
    let &Conv1dConfig { padding, stride, dilation, groups, .. } = config;
    let axis = Axis { size: x.dims3()?.2, kernel: weight.dims3()?.2, padding, stride, dilation };
    convolve(x, weight, bias, &[axis], groups)
}

/// Convolves `x`, of `[batch, in, height, width]`, with `weight`, of `[out, in / groups, height, width]`.
pub fn conv2d(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, config: &Conv2dConfig) -> Result<Tensor> {
    let &Conv2dConfig { padding, stride, dilation, groups, .. } = config;
    let ((_, _, height, width), (_, _, rows, columns)) = (x.dims4()?, weight.dims4()?);
    let axes =
        [(height, rows), (width, columns)].map(|(size, kernel)| Axis { size, kernel, padding, stride, dilation });
    convolve(x, weight, bias, &axes, groups)
}

struct Axis {
    size: usize,
    kernel: usize,
    padding: usize,
    stride: usize,
    dilation: usize,
}

impl Axis {
    fn outputs(&self) -> Result<usize> {
        let &Self { size, kernel, padding, stride, dilation } = self;
        if kernel == 0 || stride == 0 || dilation == 0 {
            bail!("a convolution's kernel size, stride and dilation must be at least 1");
        }
        let reach = dilation * (kernel - 1) + 1;
        match (size + 2 * padding).checked_sub(reach) {
            Some(room) => Ok(room / stride + 1),
            None => bail!("a kernel that spans {reach} does not fit an input of {size} with padding {padding}"),
        }
    }

    /// The input position under one tap of the kernel, unless that is padding.
    fn source(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation).checked_sub(self.padding).filter(|&at| at < self.size)
    }
}

/// For each output position, the flat input position under each tap.
fn windows(axes: &[Axis]) -> Result<Vec<Vec<Option<usize>>>> {
    axes.iter().try_fold(vec![vec![Some(0)]], |outer, axis| {
        let outputs = axis.outputs()?;
        let extend = |window: &[Option<usize>], output| {
            let taps = |&at: &Option<usize>| {
                (0..axis.kernel).map(move |tap| Some(at? * axis.size + axis.source(output, tap)?))
            };
            window.iter().flat_map(taps).collect()
        };
        Ok(outer.iter().flat_map(|window| (0..outputs).map(|output| extend(window, output))).collect())
    })
}

fn convolve(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, axes: &[Axis], groups: usize) -> Result<Tensor> {
    let (batch, channels, filters, group_channels) = (x.dim(0)?, x.dim(1)?, weight.dim(0)?, weight.dim(1)?);
    if groups == 0 || channels != group_channels * groups || !filters.is_multiple_of(groups) {
        bail!("a kernel of {:?} in {groups} groups does not fit an input of {:?}", weight.dims(), x.dims());
    }
    let windows = windows(axes)?;
    let (positions, taps) = (windows.len(), windows[0].len());

    // With channels last, each tap is one contiguous copy. Padding reads a row of zeros after the last position.
    let zeros_at = axes.iter().map(|axis| axis.size).product();
    let sources = windows.iter().flatten().map(|at| at.unwrap_or(zeros_at) as u32);
    let input = x.flatten_from(2)?.transpose(1, 2)?.contiguous()?.pad_with_zeros(1, 0, 1)?;
    let patches = input.index_select(&Tensor::from_iter(sources, x.device())?, 1)?;
    let kernel = weight.flatten_from(2)?.transpose(1, 2)?.contiguous()?;

    let (rows, depth) = (batch * positions, taps * group_channels);
    let output = if groups == 1 {
        linear(&patches.reshape((rows, depth))?, &kernel.reshape((filters, depth))?, bias)?
    } else {
        let patches = patches.reshape((rows * taps, groups, group_channels))?.transpose(0, 1)?;
        let kernel = kernel.to_dtype(x.dtype())?.reshape((groups, filters / groups, depth))?;
        let output = patches.reshape((groups, rows, depth))?.matmul(&kernel.t()?)?;
        let output = output.transpose(0, 1)?.reshape((rows, filters))?;
        bias.map_or_else(|| Ok(output.clone()), |bias| output.broadcast_add(&bias.to_dtype(x.dtype())?))?
    };
    let shape: Vec<usize> =
        [Ok(batch), Ok(filters)].into_iter().chain(axes.iter().map(Axis::outputs)).collect::<Result<_>>()?;
    output.reshape((batch, positions, filters))?.transpose(1, 2)?.reshape(shape)
}
