//! `lora chat`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::json;

use super::flags::{DeviceFlags, ModelFlags, With};
use super::generate_flags::GenerateFlags;
use super::load::load;
use super::output::Output;
use crate::error::{Error, Result};
use crate::generate::{Conversation, Generator, cut_answers};

#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  lora chat --adapter my-adapter
  lora chat --model HuggingFaceTB/SmolLM2-135M-Instruct --system \"Be brief.\" --temperature 0.7")]
pub(super) struct Flags {
    #[command(flatten)]
    model: ModelFlags,
    /// A Jinja chat template to use instead of the model's
    #[arg(id = "chat-template", long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// An image to show with the first message. Any number; `/image FILE` shows one later
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// The size of an image after resizing, as an edge in pixels [default: the adapter's, or the checkpoint's]
    #[arg(long, value_name = "PIXELS")]
    image_size: Option<usize>,
    #[command(flatten)]
    generation: GenerateFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

pub(super) fn run(flags: &Flags, output: &Output) -> Result<()> {
    let options = flags.generation.options(None, output)?;
    flags.device.warn_of_idle(output);
    let files = flags.model.open(flags.chat_template.as_deref())?;
    let model = load(&files, flags.device.load_options()?, output)?;
    let generator = Generator::new(&files.checkpoint)?;
    let mut conversation =
        Conversation::new(&generator, &model, &options)?.with(flags.image_size, Conversation::image_size);
    flags.image.iter().try_for_each(|image| conversation.show(image))?;
    if !conversation.has_history() {
        output.warning("this model is asked in plain text and not as a chat, so each line is answered alone");
    }

    let mut editor = io::stdin().is_terminal().then(DefaultEditor::new).transpose().map_err(Error::invalid)?;
    let is_interrupted = Arc::new(AtomicBool::new(false));
    if editor.is_some() {
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&is_interrupted))
            .map_err(Error::invalid)?;
        output.note("Chat", "/clear forgets the turns so far, Ctrl-C stops an answer, and /exit or Ctrl-D leaves");
    }
    let mut turns = Vec::new();
    while let Some(line) = next_line(editor.as_mut())? {
        match line.trim() {
            "" => continue,
            "/exit" | "/quit" => break,
            "/clear" => {
                conversation.clear();
                continue;
            }
            said if let Some(path) = said.strip_prefix("/image ") => {
                match conversation.show(path.trim().trim_matches(['"', '\''])) {
                    Err(error) if editor.is_some() => output.warning(error),
                    shown => shown?,
                }
                continue;
            }
            _ => is_interrupted.store(false, Ordering::Relaxed),
        }
        let mut show = output.answer();
        let answer = conversation.say_in_pieces(&line, |piece| match is_interrupted.load(Ordering::Relaxed) {
            true => Err(Error::invalid("stopped")),
            false => show(piece),
        });
        output.piece("\n")?;
        match answer {
            Ok(answer) => {
                let mut said = json!({"role": "assistant", "content": answer.text()});
                answer.reasoning().into_iter().for_each(|reasoning| said["reasoning"] = reasoning.into());
                turns.extend([json!({"role": "user", "content": line}), said]);
                cut_answers(answer.is_cut().into(), 1).iter().for_each(|warning| output.warning(warning));
            }
            Err(error) if editor.is_some() => {
                output.warning(format!("{error} (this turn is forgotten; /clear forgets all)"))
            }
            Err(error) => return Err(error),
        }
    }
    output.json(json!({ "messages": turns }))
}

fn next_line(editor: Option<&mut DefaultEditor>) -> Result<Option<String>> {
    let Some(editor) = editor else {
        return io::stdin().lines().next().transpose().map_err(|cause| Error::io("standard input", cause));
    };
    match editor.readline("> ") {
        Ok(line) => editor.add_history_entry(&line).map(|_| Some(line)).map_err(Error::invalid),
        Err(ReadlineError::Eof | ReadlineError::Interrupted) => Ok(None),
        Err(cause) => Err(Error::invalid(cause)),
    }
}
