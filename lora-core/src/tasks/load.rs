//! Has a model's task read a data set.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use super::encoder::Encoder;
use super::entry::TaskEntry;
use super::facts::Facts;
use super::source::Source;
use super::{DataOptions, Dataset, Objective, SAMPLING_SETTINGS};
use crate::checkpoint::Checkpoint;
use crate::config::{TaskName, Usage};
use crate::error::{Error, Result};
use crate::network::{Model, Task};
use crate::records::DataFiles;
use crate::setting::{
    COMPLETION_FIELD, FORMAT, IMAGE_SIZE, INSTRUCTION, LABEL_FIELD, OBJECTIVE, PAIR_FIELD, PROMPT_FIELD,
    PROMPT_TEMPLATE, SEPARATOR, SYSTEM, TEXT_FIELD,
};

impl Dataset {
    /// Reads records, prose or a folder of `CLASS/image`, with the tokenizer or preprocessing of `checkpoint`. `path` is
    /// any location that [`DataFiles`] takes. Show the user its [`warnings`](Self::warnings).
    ///
    /// # Errors
    /// The first bad record or image is named with its place. Data with nothing to supervise is an error too.
    pub fn load(path: impl AsRef<Path>, model: &Model, checkpoint: &Checkpoint, options: &DataOptions) -> Result<Self> {
        Self::from_files(&DataFiles::open([path])?, model, checkpoint, options)
    }

    /// Reads records from JSON Lines, JSON or CSV in memory. Errors give `name` as the file.
    pub fn from_text(
        name: &str,
        text: &str,
        model: &Model,
        checkpoint: &Checkpoint,
        options: &DataOptions,
    ) -> Result<Self> {
        Self::from_files(&DataFiles::in_memory(name, text), model, checkpoint, options)
    }

    /// As [`load`](Self::load), for data in any number of places.
    pub fn from_files(
        files: &DataFiles,
        model: &Model,
        checkpoint: &Checkpoint,
        options: &DataOptions,
    ) -> Result<Self> {
        if let Some(objective) = options.objective.filter(|&it| it != Objective::Sft)
            && !matches!(model.task(), Task::CausalLm(_))
        {
            let why = format!("{objective} is for decoders that write text, but this model does {}", model.task());
            return Err(Error::setting(OBJECTIVE, why));
        }
        let options = &options.for_model(model);
        let (entry, mut source) =
            (TaskEntry::of(model)?, Source::new(files, Encoder::new(model, checkpoint, options)?));
        options.teacher.iter().try_for_each(|teacher| teacher.check_fits(model, source.encoder.tokenizer().ok()))?;
        entry.settings.iter().try_for_each(|&number| source.derive(number, number.default).map(drop))?;
        let examples = (entry.read)(&mut source)?;

        let Source { encoder, mut warnings, facts, mut heeded, .. } = source;
        let [has_text, has_chats, has_plain] =
            [&encoder.has_text, &encoder.has_chats, &encoder.has_plain_prompts].map(|has| has.load(Relaxed));
        heeded.extend(facts.settings.iter().map(|&(setting, _)| setting));
        heeded.extend(
            [FORMAT, SYSTEM].into_iter().filter(|_| has_chats || has_plain).chain(has_plain.then_some(SEPARATOR)),
        );
        heeded.extend(heeded.contains(&PROMPT_FIELD).then_some(PROMPT_TEMPLATE));
        let has_images = (0..examples.count()).any(|index| examples.get(index).images().next().is_some());
        heeded.extend(has_images.then_some(IMAGE_SIZE));
        options.teacher.iter().filter(|_| has_images).try_for_each(|teacher| teacher.check_sees_as(model))?;
        options.warn_of_idle(&heeded, &mut warnings);

        let task = model.task_name().filter(|&task| task != TaskName::Classify).map(|task| task.to_string());
        // What these records do not tell stays as the model was trained.
        let earlier = Some(encoder.trained.clone()).filter(|earlier| earlier.task == task).unwrap_or_default();
        let given = |setting, value: &Option<String>| value.clone().filter(|_| heeded.contains(&setting));
        let input = [
            given(PROMPT_FIELD, &options.prompt_field),
            given(PROMPT_TEMPLATE, &options.prompt_template),
            given(TEXT_FIELD, &options.text_field),
        ];
        let [prompt_field, prompt_template, text_field] = match input {
            [None, None, None] => {
                [&earlier.prompt_field, &earlier.prompt_template, &earlier.text_field].map(Clone::clone)
            }
            given => given,
        };
        let own = entry.settings.iter().chain(facts.objective.entry().settings).chain(&SAMPLING_SETTINGS);
        let is_chosen = |&&(setting, value): &&(_, f64)| {
            own.clone().find(|it| it.setting == setting).is_some_and(|it| it.default != value)
        };
        let is_pair = |index| {
            facts.usage.has_pairs || examples.get(index).sequences.first().is_some_and(|first| !first.types.is_empty())
        };
        let format = if has_text { encoder.usage() } else { earlier.format_alone() };
        let image_size = options.image_size.filter(|_| has_images).or(earlier.image_size);
        let of_processor = model.vision().zip(image_size).map(|(vision, edge)| vision.processor_settings(edge));
        let usage = Usage {
            prompt_field,
            prompt_template,
            text_field,
            completion_field: given(COMPLETION_FIELD, &options.completion_field).or(earlier.completion_field),
            pair_field: given(PAIR_FIELD, &options.pair_field).or(earlier.pair_field),
            label_field: given(LABEL_FIELD, &options.label_field).or(earlier.label_field),
            separator: given(SEPARATOR, &options.separator).filter(|_| !has_text).or(format.separator.clone()),
            ignored_fields: options.ignore_field.clone(),
            has_pairs: (0..examples.count()).all(is_pair),
            task,
            objective: Some(facts.objective).filter(|&it| it != Objective::Sft).map(|it| it.to_string()),
            settings: facts
                .settings
                .iter()
                .filter(is_chosen)
                .map(|&(it, value)| (it.name().to_owned(), value))
                .collect(),
            language: facts.usage.language.clone(),
            instruction: given(INSTRUCTION, &options.instruction).or(earlier.instruction),
            image_size,
            processor_settings: of_processor
                .and_then(|it| it.as_object().cloned())
                .unwrap_or(earlier.processor_settings),
            has_images: has_images || earlier.has_images,
            ..format
        };
        let is_dated = has_chats && encoder.tokenizer()?.tells_date();
        Ok(Self::whole(
            entry,
            examples,
            Facts { usage, format: encoder.format, has_text, has_chats, is_dated, ..facts },
            warnings.lines(),
        ))
    }
}
