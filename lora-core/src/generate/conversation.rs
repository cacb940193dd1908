//! A chat that goes on.

use std::path::PathBuf;

use super::batch::{Batch, decoder};
use super::generator::of_text;
use super::writer::Piece;
use super::{GenerateOptions, Generation, Generator};
use crate::config::Usage;
use crate::error::Result;
use crate::images::{ChatImages, ImageFile};
use crate::network::Model;
use crate::tasks::Content;
use crate::tokenizer::{Chat, Message};

/// A chat with one model. It keeps the turns so far, and what the model has computed of them.
pub struct Conversation<'a> {
    generator: &'a Generator,
    model: &'a Model,
    options: GenerateOptions,
    usage: Usage,
    chat: Chat,
    /// For the next message.
    images: Vec<ImageFile>,
    batch: Batch<'a, ()>,
}

impl<'a> Conversation<'a> {
    /// Starts one with no turns.
    pub fn new(generator: &'a Generator, model: &'a Model, options: &GenerateOptions) -> Result<Self> {
        decoder(model).and(options.check())?;
        let (usage, batch) = (model.usage()?, Batch::new(model, 1, usize::MAX));
        Ok(Self { generator, model, options: options.clone(), usage, chat: Chat::default(), images: Vec::new(), batch })
    }

    /// The size of an image after resizing, as an edge in pixels. Default: the adapter's, or the checkpoint's.
    #[must_use]
    pub fn image_size(mut self, pixels: usize) -> Self {
        self.usage.image_size = Some(pixels);
        self
    }

    /// Shows the image in this file with the next message.
    pub fn show(&mut self, path: impl Into<PathBuf>) -> Result<()> {
        let image = ImageFile::at(path);
        ChatImages::of([image.clone()], self.model, self.usage.image_size).map(|_| self.images.push(image))
    }

    /// Whether an answer sees the earlier turns. It does not if the model is asked in plain text.
    pub(crate) fn has_history(&self) -> bool {
        !self.options.raw
            && if self.usage.is_plain() { self.usage.has_history } else { self.generator.tokenizer.has_chat_template() }
    }

    /// Answers the user's next message, as [`Generator::generate`] does. After an error the turn is forgotten.
    pub fn say(&mut self, message: &str, on_text: impl FnMut(&str) -> Result<()>) -> Result<Generation> {
        self.say_in_pieces(message, of_text(on_text))
    }

    pub(crate) fn say_in_pieces(
        &mut self,
        message: &str,
        on_piece: impl FnMut(&Piece) -> Result<()>,
    ) -> Result<Generation> {
        let mut chat = self.chat.clone();
        chat.messages.push(Message::new("user", message));
        self.images.drain(..).for_each(|image| chat.show(image));
        let prompt =
            if self.has_history() || chat.has_images() { Content::Chat(chat.clone()).into() } else { message.into() };
        let options = self.options.clone().seed(self.options.seed.wrapping_add(self.chat.messages.len() as u64));
        let request = self.generator.request(self.model, &prompt, &self.usage, &options)?;
        let answer = self.generator.run_alone(&mut self.batch, request, on_piece)?;
        chat.messages.push(Message {
            reasoning: answer.reasoning().map(str::to_owned),
            ..Message::new("assistant", answer.text())
        });
        self.chat = chat;
        Ok(answer)
    }

    /// Forgets all turns.
    pub fn clear(&mut self) {
        (self.chat, self.images) = Default::default();
    }
}

impl std::fmt::Debug for Conversation<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Conversation").field("chat", &self.chat).finish_non_exhaustive()
    }
}
