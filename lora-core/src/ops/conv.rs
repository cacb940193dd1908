//! Convolutions as a gather and a matrix product.
//!
//! candle's own give a wrong kernel gradient for a batch in one dimension, and fail for some strides in two.
//! Its transposed ones have no backward pass, or one that fails as well, and in one dimension a batch with no
//! padding gets wrong values.

use candle_core::{Result, Tensor, bail};
use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};

use super::linear::linear_in;
use super::precision::Precision;
use super::transpose::transposed;

/// Convolves `x`, of `[batch, in, length]`, with `weight`, of `[out, in / groups, kernel]`.
pub fn conv1d(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, config: &Conv1dConfig) -> Result<Tensor> {
    conv1d_in(Precision::Exact, x, weight, bias, config)
}

pub(crate) fn conv1d_in(
    precision: Precision,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    config: &Conv1dConfig,
) -> Result<Tensor> {
    let &Conv1dConfig { padding, stride, dilation, groups, .. } = config;
    let axis = Axis { size: x.dims3()?.2, kernel: weight.dims3()?.2, padding, stride, dilation };
    convolve(precision, x, weight, bias, &[axis], groups)
}

/// Convolves `x`, of `[batch, in, height, width]`, with `weight`, of `[out, in / groups, height, width]`.
pub fn conv2d(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, config: &Conv2dConfig) -> Result<Tensor> {
    conv2d_in(Precision::Exact, x, weight, bias, config)
}

pub(crate) fn conv2d_in(
    precision: Precision,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    config: &Conv2dConfig,
) -> Result<Tensor> {
    let &Conv2dConfig { padding, stride, dilation, groups, .. } = config;
    let ((_, _, height, width), (_, _, rows, columns)) = (x.dims4()?, weight.dims4()?);
    let axes =
        [(height, rows), (width, columns)].map(|(size, kernel)| Axis { size, kernel, padding, stride, dilation });
    convolve(precision, x, weight, bias, &axes, groups)
}

/// The transposed convolution of `x`, of `[batch, in, length]`, with `weight`, of `[in, out / groups, kernel]`.
pub(crate) fn conv_transpose1d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    config: &ConvTranspose1dConfig,
) -> Result<Tensor> {
    let &ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups } = config;
    let axis = Axis { size: x.dims3()?.2, kernel: weight.dims3()?.2, padding, stride, dilation };
    spread(x, weight, bias, &[axis.transposed(output_padding)?], groups)
}

/// The same for `[batch, in, height, width]` and `[in, out, height, width]`.
pub(crate) fn conv_transpose2d(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    config: &ConvTranspose2dConfig,
) -> Result<Tensor> {
    let &ConvTranspose2dConfig { padding, output_padding, stride, dilation } = config;
    let ((_, _, height, width), (_, _, rows, columns)) = (x.dims4()?, weight.dims4()?);
    let axis = |size, kernel| Axis { size, kernel, padding, stride, dilation }.transposed(output_padding);
    spread(x, weight, bias, &[axis(height, rows)?, axis(width, columns)?], 1)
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

    /// The axis of the convolution whose transpose this is.
    fn transposed(self, output_padding: usize) -> Result<Self> {
        let &Self { size, kernel, padding, stride, dilation } = &self;
        let reach = size.saturating_sub(1) * stride + dilation * kernel.saturating_sub(1) + 1 + output_padding;
        match reach.checked_sub(2 * padding) {
            Some(size @ 1..) => Ok(Self { size, ..self }),
            _ => bail!("a padding of {padding} leaves nothing of a transposed convolution's {reach} outputs"),
        }
    }

    /// The input position under one tap of the kernel, unless that is padding.
    fn source(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation).checked_sub(self.padding).filter(|&at| at < self.size)
    }
}

/// For each of so many `outputs` along the axes, the flat input position under each tap.
fn windows(axes: &[Axis], outputs: &[usize]) -> Vec<Vec<Option<usize>>> {
    axes.iter().zip(outputs).fold(vec![vec![Some(0)]], |outer, (axis, &outputs)| {
        let extend = |window: &[Option<usize>], output| {
            let taps = |&at: &Option<usize>| {
                (0..axis.kernel).map(move |tap| Some(at? * axis.size + axis.source(output, tap)?))
            };
            window.iter().flat_map(taps).collect()
        };
        outer.iter().flat_map(|window| (0..outputs).map(|output| extend(window, output))).collect()
    })
}

fn check_bias(bias: Option<&Tensor>, filters: usize) -> Result<()> {
    match bias.map(Tensor::dims) {
        Some(dims) if dims != [filters] => {
            bail!("a convolution with {filters} output channels needs a bias of [{filters}], not {dims:?}")
        }
        _ => Ok(()),
    }
}

fn convolve(
    precision: Precision,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    axes: &[Axis],
    groups: usize,
) -> Result<Tensor> {
    let (batch, channels, filters, group_channels) = (x.dim(0)?, x.dim(1)?, weight.dim(0)?, weight.dim(1)?);
    if groups == 0 || channels != group_channels * groups || !filters.is_multiple_of(groups) {
        bail!("a kernel of {:?} in {groups} groups does not fit an input of {:?}", weight.dims(), x.dims());
    }
    check_bias(bias, filters)?;
    let outputs: Vec<usize> = axes.iter().map(Axis::outputs).collect::<Result<_>>()?;
    let windows = windows(axes, &outputs);
    let (positions, taps) = (windows.len(), windows[0].len());

    // With channels last, each tap is one contiguous copy. Padding reads a row of zeros after the last position.
    let zeros_at = axes.iter().map(|axis| axis.size).product();
    let sources = windows.iter().flatten().map(|at| at.unwrap_or(zeros_at) as u32);
    let input = transposed(&x.flatten_from(2)?)?.pad_with_zeros(1, 0, 1)?;
    let patches = input.index_select(&Tensor::from_iter(sources, x.device())?, 1)?;
    let kernel = weight.flatten_from(2)?.transpose(1, 2)?.contiguous()?;

    let (rows, depth) = (batch * positions, taps * group_channels);
    let output = if groups == 1 {
        linear_in(precision, &patches.reshape((rows, depth))?, &kernel.reshape((filters, depth))?, bias)?
    } else {
        let patches = patches.reshape((rows * taps, groups, group_channels))?.transpose(0, 1)?;
        let kernel = kernel.to_dtype(x.dtype())?.reshape((groups, filters / groups, depth))?;
        let output = patches.reshape((groups, rows, depth))?.matmul(&kernel.t()?)?;
        let output = output.transpose(0, 1)?.reshape((rows, filters))?;
        bias.map_or_else(|| Ok(output.clone()), |bias| output.broadcast_add(&bias.to_dtype(x.dtype())?))?
    };
    transposed(&output.reshape((batch, positions, filters))?)?.reshape([&[batch, filters], &outputs[..]].concat())
}

/// The transpose of [`convolve`]: each input position adds a patch to the outputs that a convolution would read for it.
fn spread(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, axes: &[Axis], groups: usize) -> Result<Tensor> {
    let (batch, channels, group_filters) = (x.dim(0)?, x.dim(1)?, weight.dim(1)?);
    if groups == 0 || channels != weight.dim(0)? || !channels.is_multiple_of(groups) || x.elem_count() == 0 {
        bail!("a transposed kernel of {:?} in {groups} groups does not fit an input of {:?}", weight.dims(), x.dims());
    }
    let filters = group_filters * groups;
    check_bias(bias, filters)?;
    let windows = windows(axes, &x.dims()[2..]);
    let (positions, taps) = (windows.len(), windows[0].len());

    let input = x.reshape((batch, groups, (), positions))?.permute((1, 0, 3, 2))?;
    let kernel = weight.to_dtype(x.dtype())?.reshape((groups, channels / groups, ()))?;
    let patches = input.contiguous()?.reshape((groups, batch * positions, ()))?.matmul(&kernel)?;
    let patches = patches.reshape((groups, batch, positions, group_filters, taps))?.permute((1, 2, 4, 0, 3))?;
    let patches = patches.contiguous()?.reshape((batch, positions * taps, filters))?;

    // What falls into the padding goes to one more position, which is then cut off.
    let sizes: Vec<usize> = axes.iter().map(|axis| axis.size).collect();
    let cut_at = sizes.iter().product();
    let targets = Tensor::from_iter(windows.iter().flatten().map(|at| at.unwrap_or(cut_at) as u32), x.device())?;
    let output =
        Tensor::zeros((batch, cut_at + 1, filters), x.dtype(), x.device())?.index_add(&targets, &patches, 1)?;
    let output = output.narrow(1, 0, cut_at)?;
    let output = bias.map_or_else(|| Ok(output.clone()), |bias| output.broadcast_add(&bias.to_dtype(x.dtype())?))?;
    output.transpose(1, 2)?.reshape([&[batch, filters], &sizes[..]].concat())
}
