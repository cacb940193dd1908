//! Shows examples as the model will see them.

use super::example::{Example, IGNORED};
use super::{Dataset, printable};
use crate::error::Result;

/// Turns token ids into text.
type Decode = Box<dyn Fn(&[u32]) -> Result<String>>;

impl Dataset {
    /// The first `count` examples as text that is safe to print, with each supervised part between `⟦` and `⟧`.
    pub fn preview(&self, count: usize) -> Result<String> {
        let decode = self.decoder()?;
        let class_name = |class: &u32| self.contents.classes.get(*class as usize).map_or("?", String::as_str);
        let mut preview = String::from("The model learns to predict what stands between ⟦ and ⟧.\n");
        for (index, example) in self.examples().take(count).enumerate() {
            let tokens = example.tokens();
            let cut = if example.is_cut() { ", cut" } else { "" };
            let (size, shown) = match example {
                Example::Sequence { ids, labels, .. } => {
                    (format!(": {tokens} tokens, {} supervised", example.supervised()), marked(ids, labels, &decode)?)
                }
                Example::Text { ids, class, .. } => {
                    (format!(": {tokens} tokens"), format!("{} ⟦{}⟧", decode(ids)?, class_name(class)))
                }
                Example::Image { path, class, .. } => {
                    (String::new(), format!("{} ⟦{}⟧", path.display(), class_name(class)))
                }
            };
            preview += &format!("\n--- example {}{size}{cut}\n{}\n", index + 1, printable(&shown));
        }
        Ok(preview)
    }

    /// The tokenizer's decoder, or plain numbers for a model that has no tokenizer.
    fn decoder(&self) -> Result<Decode> {
        match &self.contents.tokenizer_file {
            #[cfg(feature = "text")]
            Some(path) => {
                let tokenizer = super::Tokenizer::from_file(path)?;
                Ok(Box::new(move |ids| tokenizer.decode(ids, false)))
            }
            _ => Ok(Box::new(|ids| Ok(ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")))),
        }
    }
}

fn marked(ids: &[u32], labels: &[u32], decode: &Decode) -> Result<String> {
    let mut shown = String::new();
    let mut start = 0;
    for run in labels.chunk_by(|left, right| (*left == IGNORED) == (*right == IGNORED)) {
        // A decoder treats the space before a first token specially, so each run is decoded after some context.
        let context = start - start.min(4);
        let (before, with_run) = (decode(&ids[context..start])?, decode(&ids[context..start + run.len()])?);
        let text = match with_run.strip_prefix(&before) {
            Some(text) => text.to_owned(),
            None => decode(&ids[start..start + run.len()])?,
        };
        shown += &if run[0] == IGNORED { text } else { format!("⟦{text}⟧") };
        start += run.len();
    }
    Ok(shown)
}
