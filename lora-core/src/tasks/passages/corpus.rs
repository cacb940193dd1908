//! The passages that held-out queries are ranked against, beside their own.

use std::sync::Arc;

use super::records::Text;
use crate::error::{Error, Result};
use crate::outputs::Outputs;
use crate::parallel;
use crate::records::values::{self, find};
use crate::records::{AnyOf, DataFiles};
use crate::setting::CORPUS;
use crate::tasks::{DataOptions, Encoder, Inputs, Source};
use crate::terminal::listed;

/// By preference. A file of queries with their passages is a corpus too.
const FIELDS: [&str; 6] = ["text", "passage", "positive", "document", "contents", "context"];
/// Fewer passages than this are not worth a thread.
const GRAIN: usize = 1024;

impl DataOptions {
    /// Keeps `outputs` off the files that these options name.
    pub(crate) fn protect(&self, outputs: &mut Outputs) -> Result<()> {
        self.corpus.iter().try_for_each(|corpus| DataFiles::open([corpus])?.protect(outputs))
    }
}

/// Each passage of the corpus that the options name, if they do.
pub(in crate::tasks) fn read_corpus(
    source: &mut Source<'_>,
    encode: impl Fn(&Encoder<'_>, &str) -> Result<Text> + Sync,
) -> Result<Arc<[Text]>> {
    let Some(location) = &source.encoder.options.corpus else { return Ok(Arc::default()) };
    let options = DataOptions { encoding: source.encoder.options.encoding.clone(), ..DataOptions::default() };
    let texts = Inputs::read(&DataFiles::open([location])?, &options, &AnyOf(&FIELDS), FIELDS[0], |record| {
        let missing = || format!("has no passage (found {}); call its field \"text\"", listed(record.fields.keys()));
        let name = FIELDS.into_iter().find(|name| find(record.fields, name).is_some()).ok_or_else(missing)?;
        record.peek(name).map(|value| values::text(name, value)).transpose()
    })?;
    texts.warnings().iter().for_each(|warning| source.warnings.add("", warning));
    source.heeded.insert(CORPUS);
    let (texts, encoder) = (Vec::from_iter(texts.inputs.into_iter().flatten()), &source.encoder);
    if texts.is_empty() {
        return Err(Error::file(location, "has only blank passages; put them in its \"text\" field"));
    }
    Ok(parallel::try_map(&texts, GRAIN, |text| encode(encoder, text))?.into())
}
