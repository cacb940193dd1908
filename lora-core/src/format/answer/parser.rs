//! Parses an answer as it arrives. What it has handed out stands, whatever follows.

use super::calls::{self, ToolCall, start_of_part};
use super::{Expected, Thought};
use crate::tokenizer::Markup;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Parsed {
    pub(crate) reasoning: String,
    pub(crate) content: String,
    pub(crate) calls: Vec<ToolCall>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Start,
    Thought,
    /// In the white space after a thought.
    AfterThought,
    Content,
    /// From what looks like a call on, all waits for the end.
    Calls,
}

pub(crate) struct AnswerParser<'a> {
    markup: &'a Markup,
    expected: Expected,
    thought_tags: [String; 2],
    stops: Vec<String>,
    phase: Phase,
    /// Text whose meaning is still open, with its tokens [marked](Markup::marked).
    unread: String,
    parsed: Parsed,
    /// How many bytes of the reasoning and of the content have been handed out.
    taken: [usize; 2],
    /// Whether a stop string has come. The content then ends before it.
    pub(crate) is_stopped: bool,
}

impl<'a> AnswerParser<'a> {
    /// The `stops` count only in the content.
    pub(crate) fn new(markup: &'a Markup, expected: Expected, stops: Vec<String>) -> Self {
        let phase = expected
            .thought
            .map_or(Phase::Content, |it| if it == Thought::Open { Phase::Thought } else { Phase::Start });
        let thought_tags = markup.syntax.thought_tags().map(|tag| markup.marked(tag));
        let (unread, parsed, taken, is_stopped) = Default::default();
        Self { markup, expected, thought_tags, stops, phase, unread, parsed, taken, is_stopped }
    }

    pub(crate) fn push(&mut self, marked: &str) {
        self.unread += marked;
        while let Some(next) = self.read() {
            self.phase = next;
        }
    }

    /// Reads what is settled, and gives the next phase if this one is over.
    fn read(&mut self) -> Option<Phase> {
        let ([open, close], trimmed) = (&self.thought_tags, self.unread.trim_start());
        match self.phase {
            Phase::Start if trimmed.starts_with(open) => {
                self.unread = trimmed[open.len()..].to_owned();
                Some(Phase::Thought)
            }
            Phase::Start if open.starts_with(trimmed) => None,
            Phase::Start => {
                self.unread = self.unread.strip_prefix(&self.expected.gap).unwrap_or(&self.unread).to_owned();
                Some(Phase::Content)
            }
            Phase::Thought => {
                let closed = self.unread.find(close).map(|at| (at, at + close.len()));
                let end = closed.map_or_else(|| start_of_part(&self.unread, close), |(at, _)| at);
                let settled = self.unread[..end].trim_end().len();
                self.add_reasoning(settled);
                closed.map(|(_, after)| self.unread.drain(..after - settled)).map(|_| Phase::AfterThought)
            }
            Phase::AfterThought => {
                self.unread = trimmed.to_owned();
                (!self.unread.is_empty()).then_some(Phase::Content)
            }
            Phase::Content => {
                let (settled, is_call) = match self.expected.functions.is_empty() {
                    true => (self.unread.len(), false),
                    false => calls::before_any(&self.unread, self.markup),
                };
                let text = String::from_iter(self.unread.drain(..settled));
                self.add_content(&text);
                is_call.then_some(Phase::Calls)
            }
            Phase::Calls => None,
        }
    }

    fn add_reasoning(&mut self, length: usize) {
        let text = self.markup.shown(self.unread.drain(..length).as_str());
        self.parsed.reasoning += if self.parsed.reasoning.is_empty() { text.trim_start() } else { &text };
    }

    fn add_content(&mut self, marked: &str) {
        let (content, taken) = (&mut self.parsed.content, self.taken[1]);
        if self.is_stopped {
            return;
        }
        *content += &self.markup.shown(marked);
        if let Some(at) = self.stops.iter().filter_map(|stop| content[taken..].find(stop)).min() {
            content.truncate(taken + at);
            self.is_stopped = true;
        }
    }

    /// The reasoning and the content that are new.
    pub(crate) fn take(&mut self) -> [String; 2] {
        let (reasoning, content) = (&self.parsed.reasoning[self.taken[0]..], &self.parsed.content[self.taken[1]..]);
        let settled = self.stops.iter().map(|stop| start_of_part(content, stop)).min().unwrap_or(content.len());
        self.taken = [self.parsed.reasoning.len(), self.taken[1] + settled];
        [reasoning, &content[..settled]].map(str::to_owned)
    }

    /// What has not been taken, and the whole.
    pub(crate) fn finish(mut self) -> ([String; 2], Parsed) {
        if self.phase == Phase::Thought {
            self.add_reasoning(self.unread.trim_end().len());
        } else if !self.is_stopped {
            let (text, calls) = calls::extract(&self.unread, self.markup, &self.expected.functions);
            let follows_text = calls.is_empty() || !self.parsed.content.is_empty();
            self.add_content(if follows_text { &text } else { text.trim_start() });
            self.parsed.calls = calls;
        }
        self.stops.clear();
        (self.take(), self.parsed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::tokenizer::{AnswerSyntax, CallSyntax};

    const CALL: &str = r#"{"name": "add", "arguments": {"x": [1, "}"]}}"#;
    const CALLS: [CallSyntax; 4] = [
        CallSyntax::Json("arguments"),
        CallSyntax::NameAndJson("="),
        CallSyntax::Quoted { before_name: "=", quote: "'" },
        CallSyntax::Tagged { function: ["<f ", ">", "</f>"], parameter: ["<p ", ">", "</p>"] },
    ];

    /// What was handed out, and the result.
    fn parsed(call: CallSyntax, stops: &[&str], pieces: impl IntoIterator<Item = String>) -> ([String; 2], Parsed) {
        let syntax = AnswerSyntax::USUAL.call("<tool_call>", call, "</tool_call>");
        let markup = Markup::new(syntax, &tokenizers::Tokenizer::new(tokenizers::models::bpe::BPE::default()));
        let functions = vec![json!({"name": "add"})];
        let expected = Expected { thought: Some(Thought::Likely), functions, ..Expected::default() };
        let mut parser = AnswerParser::new(&markup, expected, stops.iter().map(|&it| it.to_owned()).collect());
        let mut taken = Vec::from_iter(pieces.into_iter().map(|piece| {
            parser.push(&piece);
            parser.take()
        }));
        let (rest, whole) = parser.finish();
        taken.push(rest);
        ([0, 1].map(|part| taken.iter().map(|piece| &*piece[part]).collect()), whole)
    }

    #[test]
    fn json_is_a_call_in_tags_or_with_an_offered_name() {
        let cases = [
            (format!("Well.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>"), "Well.", 2),
            (format!(" [{CALL}, {CALL}]"), "", 2),
            (CALL.replace("arguments", "parameters"), "", 1),
            (format!("<think>{CALL}</think>\n```json\n{CALL}\n```"), "", 1),
            (CALL.replace("add", "other"), &CALL.replace("add", "other"), 0),
            (format!("<tool_call>{}", &CALL[..30]), &format!("<tool_call>{}", &CALL[..30]), 0),
        ];
        for (text, kept, count) in cases {
            let (_, Parsed { content, calls, .. }) = parsed(CALLS[0], &[], [text]);
            assert_eq!((&*content, calls), (kept, vec![ToolCall::of(&CALL.parse().unwrap()).unwrap(); count]));
        }
    }

    #[test]
    fn a_stop_string_ends_the_content_and_not_the_thought() {
        let (taken, _) = parsed(CALLS[0], &["\n"], "<think>\na\nb\n</think>\n\nc\nd".chars().map(String::from));
        assert_eq!(taken, ["a\nb", "c"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_text_gives_the_same_whole_and_letter_by_letter(call in prop::sample::select(CALLS.to_vec()), parts in prop::collection::vec(
            prop::sample::select(vec![
                CALL, "é", " ", "\n", "add", "{", "}", "[", "]", "\"", "'", ":", ",", "=", "1", "<tool_call>", "</tool_call>", "```", "<think>",
                "</think>", "<tool_call>=add{x:", "<tool_call>add={}", "<tool_call><f add>", "<p x>1</p>", "</f>",
            ]),
            0..10,
        )) {
            let text = parts.concat();
            let (taken, whole) = parsed(call, &[], [text.clone()]);
            prop_assert_eq!(&parsed(call, &[], text.chars().map(String::from)), &(taken.clone(), whole.clone()));
            prop_assert!(!whole.calls.is_empty() || text.trim_start().starts_with("<think>") || whole.content == text);
            prop_assert_eq!(taken, [whole.reasoning, whole.content]);
        }
    }
}
