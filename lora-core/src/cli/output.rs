//! Results go to standard output and all else to standard error. Nothing here panics on a closed pipe, and all text
//! is made safe for a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::generate::Piece;
use crate::terminal::printable;

#[derive(Debug, Clone, Copy)]
pub(super) struct Output {
    json: bool,
    is_silent: bool,
}

impl Output {
    pub(super) fn new(json: bool) -> Self {
        Self { json, is_silent: false }
    }

    /// For all MPI ranks but the first, which speaks for them.
    pub(super) fn silence(&mut self) {
        self.is_silent = true;
    }

    pub(super) fn can_draw(&self) -> bool {
        !self.is_silent && io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
    }

    pub(super) fn can_colour(&self) -> bool {
        self.can_draw() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
    }

    /// A line of progress under a short heading.
    pub(super) fn note(&self, heading: &str, text: impl Display) {
        self.line(Style::new().bold(), &format!("{heading:<9}"), text);
    }

    pub(super) fn warning(&self, text: impl Display) {
        self.line(AnsiColor::Yellow.on_default().bold(), "warning:", text);
    }

    pub(super) fn error(&self, error: &Error) {
        self.line(AnsiColor::Red.on_default().bold(), "error:", error);
    }

    /// The command's result: `text`, or `json` if that was asked for.
    pub(super) fn result(&self, text: impl Display, json: Value) -> Result<()> {
        self.write(&if self.json {
            safe_json(&json.to_string()) + "\n"
        } else {
            printable(&format!("{text}\n")).into_owned()
        })
    }

    /// A part of a result that comes bit by bit. It ends with [`json`](Self::json).
    pub(super) fn piece(&self, text: &str) -> Result<()> {
        if self.json { Ok(()) } else { self.write(&printable(text)) }
    }

    /// A part of an answer. Its reasoning is no result, and so goes to standard error.
    pub(super) fn answer(&self) -> impl FnMut(&Piece) -> Result<()> {
        let (style, mut is_thinking) = (if self.can_colour() { Style::new().dimmed() } else { Style::new() }, false);
        move |piece| {
            is_thinking |= !piece.reasoning.is_empty();
            if is_thinking && !self.json {
                is_thinking = piece.text.is_empty();
                let (reasoning, end) = (printable(&piece.reasoning), if is_thinking { "" } else { "\n\n" });
                let _ = write!(io::stderr(), "{style}{reasoning}{style:#}{end}");
            }
            self.piece(&piece.text)
        }
    }

    /// A user's own source. It goes to a file or a pipe byte for byte, so that it can be applied as a patch.
    pub(super) fn source(&self, text: &str) -> Result<()> {
        if self.json || io::stdout().is_terminal() { self.piece(text) } else { self.write(text) }
    }

    /// The result of a command whose text has been printed already.
    pub(super) fn json(&self, json: Value) -> Result<()> {
        if self.json { self.write(&(safe_json(&json.to_string()) + "\n")) } else { Ok(()) }
    }

    /// As [`json`](Self::json), for a list of `count` items of which only one is in memory at a time.
    pub(super) fn json_list<T: Serialize>(&self, count: usize, item: impl Fn(usize) -> Result<T>) -> Result<()> {
        if !self.json {
            return Ok(());
        }
        self.write("[")?;
        for index in 0..count {
            let json = serde_json::to_string(&item(index)?).map_err(Error::invalid)?;
            self.write(&format!("{}{}", if index > 0 { "," } else { "" }, safe_json(&json)))?;
        }
        self.write("]\n")
    }

    fn write(&self, text: &str) -> Result<()> {
        if self.is_silent {
            return Ok(());
        }
        let mut stdout = io::stdout().lock();
        let written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
        written.map_err(|cause| Error::io("standard output", cause))
    }

    fn line(&self, style: Style, heading: &str, text: impl Display) {
        let style = if self.can_colour() { style } else { Style::new() };
        if !self.is_silent {
            let line = format!("{style}{heading}{style:#} {}\n", printable(&text.to_string()));
            // A run goes on when nobody reads its progress any more.
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }
}

/// JSON escapes only the first 32 control characters. The others that a terminal acts on are escaped here.
fn safe_json(json: &str) -> String {
    let mut line = String::new();
    for character in json.chars() {
        match printable(character.encode_utf8(&mut [0; 4])) {
            std::borrow::Cow::Borrowed(safe) => line.push_str(safe),
            std::borrow::Cow::Owned(_) => line.push_str(&format!("\\u{:04x}", u32::from(character))),
        }
    }
    line
}

/// `42s`, `3m 05s`, `2h 07m`.
pub(super) fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
    }
}
