//! A vision tower and its connector, as the file for llama.cpp's `--mmproj`.

use std::path::{Path, PathBuf};

use super::file::{GgufFile, Meta};
use super::{GgufType, add_layer, add_parameter, cannot, describe};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::model::layers;
use crate::network::{GgufLayout, Model};

pub(in crate::export) struct Projector(GgufLayout);

impl Projector {
    /// `None` for a model of text, and where the base's own file serves although none can be written.
    pub(in crate::export) fn of(model: &Model) -> Result<Option<Self>> {
        let size = model.usage()?.image_size;
        let layout = model.vision().map(|vision| vision.projector(size)).transpose()?.flatten();
        let obstacle = layout.as_ref().map_or(Some("it gives no layout for its tower"), |it| it.obstacle.as_deref());
        match (obstacle, layers(model)?.iter().find(|named| named.in_tower && named.layer.is_changed())) {
            (None, _) => Ok(layout.map(Self)),
            (Some(why), Some(named)) => Err(cannot(format!("the adapter changes {}, but {why}", named.path))),
            (Some(_), None) => Ok(None),
        }
    }

    /// llama.cpp's server finds it beside the model under this name.
    pub(in crate::export) fn path(of_model: &Path) -> PathBuf {
        let mut name = std::ffi::OsString::from("mmproj-");
        name.push(of_model.file_name().unwrap_or_default());
        of_model.with_file_name(name)
    }

    /// A tower is never quantised: it is small, and what it loses reaches every token.
    pub(in crate::export) fn write(
        &self,
        model: &Model,
        checkpoint: &Checkpoint,
        out: &Path,
        dtype: GgufType,
    ) -> Result<()> {
        let (layout, layers) = (&self.0, layers(model)?);
        let dtype = if dtype == GgufType::F32 { dtype } else { GgufType::F16 };
        let mut file = GgufFile::new(&layout.architecture, "mmproj");
        file.set("general.file_type", Meta::U32(dtype.file_type()));
        describe(&mut file, layout)?;
        let checkpoint = checkpoint.renamed(model.facts().tensor_name)?;
        for (name, place) in checkpoint.names().filter_map(|name| Some((name, layout.place_of_parameter(name)?))) {
            add_parameter(&mut file, place, checkpoint.tensor(name)?);
        }
        for named in layers.iter().filter(|named| named.in_tower) {
            add_layer(&mut file, layout, named, (dtype, false))?;
        }
        file.save(out)
    }
}
