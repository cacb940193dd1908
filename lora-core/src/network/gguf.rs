//! What an architecture says about itself so that it can be written as GGUF, and read from it.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};

use crate::ops::{self, Weight};

/// What llama.cpp calls a decoder's settings and layers. An architecture gives it to
/// [`Loader::gguf`](crate::Loader::gguf).
///
/// ```
/// use lora_core::export::{GgufLayer, GgufLayout};
///
/// let layout = GgufLayout::new("my-architecture")
///     .size("block_count", 12)
///     .number("attention.layer_norm_rms_epsilon", 1e-6)
///     .layer("model.embed_tokens", GgufLayer::new("token_embd"))
///     .layer("model.layers.*.mlp.up_proj", GgufLayer::new("blk.*.ffn_up").takes_bias(true));
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct GgufLayout {
    pub(crate) architecture: String,
    pub(crate) settings: Vec<(String, GgufSetting)>,
    pub(crate) tensors: Vec<(String, Vec<f32>)>,
    pub(crate) held: Vec<(String, Tensor)>,
    pub(crate) obstacle: Option<String>,
    layers: Vec<(String, GgufLayer)>,
    parameters: Vec<(String, GgufLayer)>,
}

#[derive(Debug, Clone)]
pub(crate) enum GgufSetting {
    Size(usize),
    Number(f64),
    Text(String),
    Sizes(Vec<usize>),
    Flags(Vec<bool>),
    Flag(bool),
    Numbers(Vec<f64>),
}

impl GgufLayout {
    /// `architecture` is llama.cpp's name for the design. It is put before each setting's key. The size of the
    /// vocabulary and the tokenizer are written without being asked for.
    pub fn new(architecture: &str) -> Self {
        let (settings, tensors, held, obstacle, layers, parameters) = Default::default();
        Self { architecture: architecture.to_owned(), settings, tensors, held, obstacle, layers, parameters }
    }

    /// For the file that llama.cpp takes as `--mmproj`, with its name for the `kind` of connector. A
    /// [`Vision`](crate::vision::Vision::projector) gives it.
    pub fn projector(kind: &str) -> Self {
        Self::new("clip").flag("has_vision_encoder", true).text("projector_type", kind)
    }

    /// A setting that is a whole number.
    pub fn size(self, key: &str, size: usize) -> Self {
        self.setting(key, GgufSetting::Size(size))
    }

    /// A setting that is an f32.
    pub fn number(self, key: &str, number: f64) -> Self {
        self.setting(key, GgufSetting::Number(number))
    }

    /// A setting that is a word.
    pub fn text(self, key: &str, text: &str) -> Self {
        self.setting(key, GgufSetting::Text(text.to_owned()))
    }

    /// A setting that is a list of whole numbers.
    pub fn sizes(self, key: &str, sizes: impl IntoIterator<Item = usize>) -> Self {
        self.setting(key, GgufSetting::Sizes(sizes.into_iter().collect()))
    }

    /// A setting that is a list of f32.
    pub fn numbers(self, key: &str, numbers: impl IntoIterator<Item = f64>) -> Self {
        self.setting(key, GgufSetting::Numbers(numbers.into_iter().collect()))
    }

    /// A setting that is true or false.
    pub fn flag(self, key: &str, flag: bool) -> Self {
        self.setting(key, GgufSetting::Flag(flag))
    }

    /// A setting that is a list of truths.
    pub fn flags(self, key: &str, flags: impl IntoIterator<Item = bool>) -> Self {
        self.setting(key, GgufSetting::Flags(flags.into_iter().collect()))
    }

    /// A vector that llama.cpp needs and that is no layer's, under its full name.
    pub fn tensor(mut self, name: &str, values: Vec<f32>) -> Self {
        self.tensors.push((name.to_owned(), values));
        self
    }

    /// A tensor that the model holds outside any layer, under its full name. It is written in f32.
    pub fn held(mut self, name: &str, tensor: Tensor) -> Self {
        self.held.push((name.to_owned(), tensor));
        self
    }

    /// Where the layer at `path` goes. A `*` stands for a block's number, in `path` and in the layer's name.
    /// A model with a layer that is not listed is refused. [`Experts`](crate::Experts) are listed by their pieces.
    pub fn layer(mut self, path: &str, layer: GgufLayer) -> Self {
        self.layers.push((path.to_owned(), layer));
        self
    }

    /// Where the checkpoint's tensor `name` goes, which is no layer's. Both names are whole, and may have a `*`.
    pub fn parameter(mut self, name: &str, place: GgufLayer) -> Self {
        self.parameters.push((name.to_owned(), place));
        self
    }

    /// Refuses the export, saying `why_not`, unless `holds`. It is for settings that llama.cpp would run differently.
    pub fn require(mut self, holds: bool, why_not: &str) -> Self {
        self.obstacle = self.obstacle.or_else(|| (!holds).then(|| why_not.to_owned()));
        self
    }

    fn setting(mut self, key: &str, value: GgufSetting) -> Self {
        self.settings.retain(|(earlier, _)| earlier != key);
        self.settings.push((key.to_owned(), value));
        self
    }

    /// The entry for the layer at `path`, with the block's number in its name.
    pub(crate) fn place(&self, path: &str) -> Option<GgufLayer> {
        place_in(&self.layers, path)
    }

    pub(crate) fn place_of_parameter(&self, name: &str) -> Option<GgufLayer> {
        place_in(&self.parameters, name)
    }

    /// The original checkpoint's tensors that the file's tensor `name` holds, with their rows if they are not all of it.
    pub(crate) fn originals(&self, name: &str) -> Vec<(String, &GgufLayer, Option<Range<usize>>)> {
        let (stem, end) = name.rsplit_once('.').unwrap_or((name, ""));
        let holds = |layer: &GgufLayer| end == "weight" || (end == "bias" && layer.takes_bias);
        let layers = self
            .layers
            .iter()
            .filter(|(_, layer)| holds(layer))
            .map(|(path, layer)| (format!("{path}.{end}"), layer, stem));
        let all = layers.chain(self.parameters.iter().map(|(original, layer)| (original.clone(), layer, name)));
        let found = all.filter_map(|(original, layer, name): (String, &GgufLayer, &str)| {
            let within = layer.within.iter().map(|(whole, rows)| (whole, Some(rows.clone())));
            let mut sources = [(&layer.name, None)].into_iter().chain(within);
            sources.find_map(|(pattern, rows)| Some((renumbered(name, pattern, &original)?, layer, rows)))
        });
        found.collect()
    }

    pub(crate) fn block_count(&self) -> Option<usize> {
        self.settings.iter().find_map(|setting| match setting {
            (key, GgufSetting::Size(count)) if key == "block_count" => Some(*count),
            _ => None,
        })
    }
}

fn place_in(entries: &[(String, GgufLayer)], name: &str) -> Option<GgufLayer> {
    entries
        .iter()
        .find_map(|(pattern, layer)| Some(GgufLayer { name: renumbered(name, pattern, &layer.name)?, ..layer.clone() }))
}

/// `target` with the number that `name` has for the `*` in `pattern`, if it fits that.
fn renumbered(name: &str, pattern: &str, target: &str) -> Option<String> {
    let Some((before, after)) = pattern.split_once('*') else { return (pattern == name).then(|| target.to_owned()) };
    let block: usize = name.strip_prefix(before)?.strip_suffix(after)?.parse().ok()?;
    Some(target.replace('*', &block.to_string()))
}

/// How llama.cpp stores one layer; see [`GgufLayout::layer`].
#[derive(Debug, Clone)]
#[must_use]
pub struct GgufLayer {
    pub(crate) name: String,
    pub(crate) takes_bias: bool,
    pub(crate) is_read_directly: bool,
    pub(crate) takes_adapter: bool,
    pub(crate) dims: Option<Vec<usize>>,
    interleaved_heads: Option<usize>,
    /// For rows and for columns.
    groups: [Option<Groups>; 2],
    values: Values,
    within: Option<(String, Range<usize>)>,
}

/// The last `groups` times `members` runs of `size` entries.
#[derive(Debug, Clone, Copy)]
struct Groups {
    groups: usize,
    members: usize,
    size: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Values {
    Same,
    PlusOne,
    NegatedExp,
}

impl GgufLayer {
    /// `name` has no `.weight` or `.bias`.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            takes_bias: false,
            is_read_directly: false,
            takes_adapter: true,
            dims: None,
            interleaved_heads: None,
            groups: [None; 2],
            values: Values::Same,
            within: None,
        }
    }

    /// Whether llama.cpp adds a bias here. If not, which is the default, a model that has one is refused.
    pub fn takes_bias(self, takes_bias: bool) -> Self {
        Self { takes_bias, ..self }
    }

    /// For a weight that llama.cpp reads directly, so that it must be f32 and takes no adapter.
    pub fn read_directly(self) -> Self {
        Self { is_read_directly: true, ..self.without_adapter() }
    }

    /// For a layer to which llama.cpp applies no adapter.
    pub fn without_adapter(self) -> Self {
        Self { takes_adapter: false, ..self }
    }

    /// Reorders the rows of each of `heads` heads, for a design whose rotary embedding pairs neighbours in llama.cpp,
    /// where transformers pairs row `i` with `i + half`.
    pub fn interleaved_heads(self, heads: usize) -> Self {
        Self { interleaved_heads: Some(heads), ..self }
    }

    /// For a design whose last rows are `groups` groups of `members` heads of `size`, where llama.cpp has every group's
    /// first head, then every group's second, and so on.
    pub fn tiled_rows(self, groups: usize, members: usize, size: usize) -> Self {
        Self { groups: [Some(Groups { groups, members, size }), self.groups[1]], ..self }
    }

    /// The same for the columns.
    pub fn tiled_columns(self, groups: usize, members: usize, size: usize) -> Self {
        Self { groups: [self.groups[0], Some(Groups { groups, members, size })], ..self }
    }

    /// llama.cpp has the weight in this shape, as where it takes a linear layer for a convolution. It is only written so.
    pub fn shaped(self, dims: impl Into<Vec<usize>>) -> Self {
        Self { dims: Some(dims.into()), ..self }
    }

    /// llama.cpp stores each value plus one.
    pub fn plus_one(self) -> Self {
        Self { values: Values::PlusOne, ..self }
    }

    /// llama.cpp stores `−exp(value)`.
    pub fn negated_exp(self) -> Self {
        Self { values: Values::NegatedExp, ..self }
    }

    /// Some files have this layer as these `rows` of the layer `name`. It is read so, and never written so.
    pub fn or_within(self, name: &str, rows: Range<usize>) -> Self {
        Self { within: Some((name.to_owned(), rows)), ..self }
    }

    #[cfg(feature = "text")]
    pub(crate) fn reorders_rows(&self) -> bool {
        self.interleaved_heads.is_some() || self.groups[0].is_some()
    }

    /// The original place of each of the file's `count` rows, or columns if `dim` is 1, unless they are the same.
    fn order(&self, dim: usize, count: usize) -> Result<Option<Vec<u32>>> {
        if let (0, Some(heads)) = (dim, self.interleaved_heads) {
            if count == 0 || !count.is_multiple_of(heads.saturating_mul(2)) {
                bail!("the {count} rows of {} do not make {heads} heads of an even size", self.name);
            }
            let size = count / heads;
            return Ok(Some(
                (0..count).map(|at| (at - at % size + at % size / 2 + at % 2 * size / 2) as u32).collect(),
            ));
        }
        let Some(Groups { groups, members, size }) = self.groups[dim].filter(|it| it.groups > 1 && it.members > 1)
        else {
            return Ok(None);
        };
        let Some(start) = count.checked_sub(groups.saturating_mul(members).saturating_mul(size)) else {
            bail!("{} is too small for {groups} groups of {members} heads of {size}", self.name);
        };
        let heads =
            (0..members).flat_map(|member| (0..groups).map(move |group| start + (group * members + member) * size));
        Ok(Some((0..start).chain(heads.flat_map(|first| first..first + size)).map(|at| at as u32).collect()))
    }

    /// `tensor` with one dimension in the file's order, or back in the original's.
    pub(crate) fn reordered(&self, tensor: &Tensor, dim: usize, is_back: bool) -> Result<Tensor> {
        let format = Weight::of(tensor).format().filter(|_| dim == 1);
        let (block, Some(&length)) = (format.map_or(1, ops::Quantization::block_size), tensor.dims().get(dim)) else {
            return Ok(tensor.clone());
        };
        let Some(mut order) = self.order(dim, length * block)? else { return Ok(tensor.clone()) };
        if is_back {
            order.clone().into_iter().zip(0..).for_each(|(original, place)| order[original as usize] = place);
        }
        let is_whole =
            |run: &[u32]| (run[0] as usize).is_multiple_of(block) && run.windows(2).all(|it| it[1] == it[0] + 1);
        let (tensor, block) = match order.chunks(block).all(is_whole) {
            true => (tensor.contiguous()?, block),
            // A block cannot be taken apart. f16 holds its values far more closely than it held the original's.
            false => (ops::dense(tensor, DType::F16)?, 1),
        };
        let order = order.into_iter().step_by(block).map(|first| first / block as u32);
        tensor.index_select(&Tensor::from_iter(order, tensor.device())?, dim)
    }

    /// An f32 tensor of the original checkpoint as the file has it.
    pub(crate) fn stored(&self, original: &Tensor) -> Result<Tensor> {
        let tensor = self.reordered(&self.reordered(original, 0, false)?, 1, false)?;
        match self.values {
            Values::Same => Ok(tensor),
            Values::PlusOne => tensor + 1.0,
            Values::NegatedExp => tensor.exp()?.neg(),
        }
    }

    /// Undoes [`stored`](Self::stored), also on quantised blocks.
    pub(crate) fn original(&self, stored: &Tensor) -> Result<Tensor> {
        let tensor = self.reordered(&self.reordered(stored, 0, true)?, 1, true)?;
        match self.values {
            Values::Same => Ok(tensor),
            Values::PlusOne => ops::dense(&tensor, DType::F32)? - 1.0,
            Values::NegatedExp => ops::dense(&tensor, DType::F32)?.neg()?.log(),
        }
    }
}
