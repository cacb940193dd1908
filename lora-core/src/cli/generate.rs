//! `lora generate`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::flags::{DeviceFlags, ModelFlags, With, unescaped};
use super::generate_flags::GenerateFlags;
use super::load::load;
use super::output::Output;
use super::results::{self, OutFlags, one_line};
use super::table_flags::choice;
use crate::config::Usage;
use crate::data::{DataFiles, DataOptions, Inputs, PromptFormat, Question};
use crate::error::Result;
use crate::generate::{Answered, GenerateOptions, Generator, Prompt, cut_answers};
use crate::network::Model;
use crate::outputs::Journal;
use crate::records::Row;
use crate::results::ResultsFile;

/// The field that a record gains.
pub(super) const FIELD: &str = "generated";
pub(super) const BASE_FIELD: &str = "base_generated";

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  lora generate --adapter my-adapter --prompt \"Why is the sky blue?\"
  lora generate --adapter my-adapter --data questions.csv --out answers.csv
  lora generate --adapter my-adapter --image scan.png --prompt \"What is the total?\"
  lora generate --model openai/whisper-tiny --data clip.mp3 --language en
  lora generate --model HuggingFaceTB/SmolLM2-135M --prompt \"Once upon a time\" \\
    --temperature 0.8 --top-p 0.95")]
pub(super) struct Flags {
    #[command(flatten)]
    model: ModelFlags,
    /// What the user says, or the text to continue. It is put in the adapter's prompt format
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present_any = ["data", "image"])]
    #[arg(conflicts_with_all = ["data", "out", "overwrite", "prompt_field", "prompt_template", "completion_field", "ignore_field", "encoding", "batch_size", "language"])]
    prompt: Option<String>,
    /// An image to show before the prompt. Any number
    #[arg(long, value_name = "FILE", conflicts_with_all = ["data", "out", "overwrite", "raw", "separator"])]
    image: Vec<PathBuf>,
    /// The size of an image after resizing, as an edge in pixels [default: the adapter's, or the checkpoint's]
    #[arg(long, value_name = "PIXELS")]
    image_size: Option<usize>,
    /// The prompt of images that have none [default: the adapter's]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "prompt")]
    instruction: Option<String>,
    /// Answer each record of these files or each line of a .txt file; or take these audio files or images, or folders of them
    #[arg(long, value_name = "PATH", num_args = 1..)]
    data: Vec<PathBuf>,
    #[command(flatten)]
    out: OutFlags,
    /// The field or column that holds the prompt, or several, as in a,b [default: the adapter's, or prompt]
    #[arg(long, value_name = "NAME")]
    prompt_field: Option<String>,
    /// The prompt as a text with columns in it, such as '{Subject}: {Body}' [default: the adapter's]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = unescaped, conflicts_with = "prompt_field")]
    prompt_template: Option<String>,
    /// Whether a prompt goes through the chat template [default: the adapter's prompt format]
    #[arg(long, value_parser = choice::<PromptFormat>(), conflicts_with = "raw")]
    format: Option<PromptFormat>,
    /// The field or column that holds the answer, which is not shown to the model
    #[arg(long, value_name = "NAME")]
    completion_field: Option<String>,
    /// Read the records without these fields, such as an image that does not matter
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    ignore_field: Vec<String>,
    /// Ask with no chat template, and put this after each prompt [default: the adapter's]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = unescaped)]
    #[arg(conflicts_with_all = ["system", "chat-template"])]
    separator: Option<String>,
    /// The encoding of text files, such as windows-1250 [default: detected]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// The language of audio files whose records name none, such as en [default: the adapter's, or detected]
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// Records that are answered at once [default: 16]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// A Jinja chat template to use instead of the model's
    #[arg(id = "chat-template", long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    #[command(flatten)]
    generation: GenerateFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub(super) fn run(flags: &Flags, output: &Output) -> Result<()> {
    let options = flags.generation.options(flags.batch_size, output)?;
    flags.device.warn_of_idle(output);
    let files = flags.model.open(flags.chat_template.as_deref())?;
    let usage = files.usage();
    if flags.chat_template.is_some() && usage.is_plain() && flags.prompt.is_some() {
        output.warning("--chat-template has no effect, since the adapter was trained on plain text");
    }
    let loading = flags.device.load_options()?;
    let load = || Ok::<_, crate::Error>((load(&files, loading.clone(), output)?, Generator::new(&files.checkpoint)?));
    let asking = DataOptions::default()
        .with(flags.separator.as_ref(), DataOptions::separator)
        .with(flags.image_size, DataOptions::image_size)
        .with(flags.instruction.as_ref(), DataOptions::instruction)
        .with(flags.format, DataOptions::format);
    if flags.data.is_empty() {
        let text = [&flags.prompt, &flags.instruction, &usage.instruction].into_iter().flatten().next();
        let prompt = flags.image.iter().fold(text.map_or("", String::as_str).into(), Prompt::image);
        if flags.image.is_empty() && flags.image_size.is_some() {
            output.warning("--image-size has no effect without --image");
        }
        let (model, generator) = load()?;
        let usage = asking.usage_for_one(&usage, generator.tokenizer.has_chat_template())?;
        let generation = generator.answer_as(&model, (&prompt, &usage), &options, output.answer())?;
        output.piece("\n")?;
        let answer = Answered::from(&generation);
        // A text that is cut shows it, but a thought or JSON does not.
        let is_lost = answer.is_cut && (answer.text.is_empty() || options.demands.schema.is_some());
        cut_answers(is_lost.into(), 1).iter().for_each(|warning| output.warning(warning));
        let counts = [("tokens", json!(generation.ids().len())), ("seconds", json!(generation.seconds()))];
        return output.json(answer.fields("text", answer.has_rest()).into_iter().chain(counts).collect());
    }

    let data = DataFiles::open_held_out(&flags.data)?;
    let file = flags.out.claim(flags.generation.outputs(), (&files, &loading), &data)?;
    let reading = asking
        .with(flags.prompt_template.as_ref(), DataOptions::prompt_template)
        .with(flags.prompt_field.as_ref(), DataOptions::prompt_field)
        .with(flags.completion_field.as_ref(), DataOptions::completion_field)
        .with(flags.encoding.as_ref(), DataOptions::encoding)
        .with(flags.language.as_ref(), DataOptions::language)
        .ignore_fields(&flags.ignore_field);
    let (model, generator) = load()?;
    if flags.language.is_some() && !model.task().transcribes() {
        output.warning("--language has no effect with a model that hears no speech");
    }
    let reading = reading.recalling(&usage, &data);
    let questions = data.questions_for(&model, &reading)?;
    let usage = reading.usage_for(&model, &questions, &usage, generator.tokenizer.has_chat_template())?;
    questions
        .warnings()
        .iter()
        .chain(&generator.warnings(&questions, &usage, &options))
        .for_each(|it| output.warning(it));
    let answers = answer_all(&generator, &model, &questions, (&usage, &options), (file.as_ref(), FIELD), output)?;
    let (count, answer) = (questions.inputs().len(), |index| answers.get::<Answered>(index));
    let has_rest = (0..count).any(|index| answer(index).is_ok_and(|answer| answer.has_rest()));
    let row = |index| Ok(questions.row(index)?.joined(Row::new(answer(index)?.fields(FIELD, has_rest))?));
    match &file {
        Some(file) => results::write(file, count, row, output)?,
        None => (0..count).try_for_each(|index| output.piece(&(one_line(&answer(index)?.with_calls()) + "\n")))?,
    }
    output.json_list(count, row)
}

/// Each question's [`Answered`]. `file` is where they will go, with the name of their field.
pub(super) fn answer_all(
    generator: &Generator,
    model: &Model,
    questions: &Inputs<Question>,
    asking: (&Usage, &GenerateOptions),
    file: (Option<&ResultsFile>, &str),
    output: &Output,
) -> Result<Journal> {
    crate::ops::keep_freed_memory();
    let count = questions.inputs().len();
    let answers =
        generator.answer_questions(model, questions, asking, file, results::progress("Answering", count, output))?;
    let cut = (0..count).map(|index| answers.get(index).map(|answer: Answered| usize::from(answer.is_cut)));
    let whose = if file.1 == BASE_FIELD { "without the adapter, " } else { "" };
    cut_answers(cut.sum::<Result<_>>()?, count).iter().for_each(|cut| output.warning(format!("{whose}{cut}")));
    Ok(answers)
}
