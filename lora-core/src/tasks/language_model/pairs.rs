//! Preference pairs, in the layouts that data sets give them.

use serde_json::Value;

use super::judging_fields::{CHOSEN, REJECTED, chosen_field, rejected_field};
use super::messages::{chat, messages};
use super::records::{Transcripts, is_chat};
use crate::format::Transcript;
use crate::records::values::{self, Refusal, same_name};
use crate::records::{Fields, Record, meaning};
use crate::setting::{COMPLETION_FIELD, PROMPT_FIELD};
use crate::terminal::quoted;
use crate::tokenizer::Message;

/// What a pair's prompt is called where it is a user's request, and not text to go on from.
const REQUESTS: [&str; 3] = ["question", "query", "input"];

/// An answer as text or as a list of messages. ShareGPT gives it as one message.
fn answer(record: &Record<'_>, name: &str) -> Result<Value, Refusal> {
    let missing = || format!("has no {} answer; DPO needs \"chosen\" and \"rejected\" in every record", quoted(name));
    let value = record.take(name).or_else(|| values::present(record.fields, name)).ok_or_else(missing)?;
    Ok(match value {
        Value::Object(_) => Value::Array(vec![value.clone()]),
        _ if is_chat(value) => values::list(name, value).map_or_else(|_| value.clone(), |list| list.to_vec().into()),
        _ => value.clone(),
    })
}

impl Transcripts<'_> {
    /// Whether a record has a rejected answer, and no flag picks one answer alone.
    pub fn is_preference(&self, record: &Record<'_>) -> bool {
        let is_pair = |name| record.peek(name).is_some() || chosen_field(record.fields).is_some();
        rejected_field(record.fields).is_some_and(is_pair)
            && self.options.completion_field.is_none()
            && self.options.text_field.is_none()
    }

    /// The chosen answer and the rejected one, each after their prompt.
    pub fn preference(&self, record: &Record<'_>) -> Result<[Transcript; 2], Refusal> {
        [PROMPT_FIELD, COMPLETION_FIELD].into_iter().for_each(|setting| record.heed(setting));
        if let Some(Value::Object(input)) = record.peek("input").filter(|input| input["messages"].is_array()) {
            return self.with_nested_input(record, input);
        }
        let rejected = rejected_field(record.fields).unwrap_or(REJECTED[0]);
        let chosen = self.options.completion_field.as_deref().or(chosen_field(record.fields));
        let has_own_answer = [self.completion, "messages", "conversations", "output", "response"];
        let pair = match chosen {
            None if has_own_answer.iter().any(|name| values::present(record.fields, name).is_some()) => {
                self.beside_own_answer(record, rejected)?
            }
            chosen => self.after_prompt(record, [chosen.unwrap_or(CHOSEN[0]), rejected])?,
        };
        check_scores(record).map(|()| pair)
    }

    /// OpenAI's form has the chat and its tools inside `input`.
    fn with_nested_input(&self, record: &Record<'_>, input: &Fields) -> Result<[Transcript; 2], Refusal> {
        let mut flat = input.clone();
        for name in [chosen_field(record.fields), rejected_field(record.fields)].into_iter().flatten() {
            flat.insert(name.to_owned(), answer(record, name)?);
        }
        flat.shift_remove("input");
        record.take("input");
        let inner = Record::new(&flat).with_images(record.images);
        let pair = self.preference(&inner)?;
        inner.finish().into_iter().for_each(|warning| record.warn(warning));
        Ok(pair)
    }

    /// An ordinary record, whose own answer is the chosen one.
    fn beside_own_answer(&self, record: &Record<'_>, name: &str) -> Result<[Transcript; 2], Refusal> {
        let (chosen, rejected) = (self.own_kind(record)?.with_last_answer_only(record), answer(record, name)?);
        let mut other = chosen.clone();
        match &mut other {
            Transcript::Completion { completion, .. } => *completion = values::text(name, &rejected)?,
            Transcript::Chat(chat) | Transcript::Instruction(chat) => {
                let turns = match &rejected {
                    Value::Array(_) => messages(record, name, &rejected)?,
                    text => vec![Message::new("assistant", &values::text(name, text)?)],
                };
                if turns.first().is_some_and(|first| first.role() != "assistant") {
                    let own = ["messages", "conversations"].into_iter().find(|name| record.peek(name).is_some());
                    return self.after_prompt(record, [own.unwrap_or(CHOSEN[0]), name]);
                }
                let unanswered = || format!("has {}, but no \"chosen\" answer, and none ends its chat", quoted(name));
                chat.messages.pop_if(|last| last.role() == "assistant").ok_or_else(unanswered)?;
                chat.messages.extend(turns);
            }
            Transcript::Text { .. } | Transcript::Tokens { .. } => {
                return Err(format!("has {}, but no prompt", quoted(name)));
            }
        }
        Ok([chosen, other])
    }

    fn after_prompt(&self, record: &Record<'_>, names: [&str; 2]) -> Result<[Transcript; 2], Refusal> {
        let answers = [answer(record, names[0])?, answer(record, names[1])?];
        let each = |kind: &dyn Fn(usize) -> Result<Transcript, Refusal>| Ok([kind(0)?, kind(1)?]);
        if answers.iter().all(Value::is_array) {
            let chats = [messages(record, names[0], &answers[0])?, messages(record, names[1], &answers[1])?];
            if chats.iter().all(|chat| chat.first().is_some_and(|first| first.role() != "assistant")) {
                return self.whole_chats(record, names[0], &chats);
            }
        }
        let first_of = |names: [_; 3]| names.into_iter().find_map(|name| Some((name, record.take(name)?)));
        if let Some(prompt) = first_of([self.prompt, "conversations", "messages"]) {
            return each(&|which| self.answered(record, prompt, (names[which], &answers[which])));
        }
        if self.options.prompt_field.is_none() {
            if record.peek("instruction").is_some() {
                return each(&|which| Ok(self.instruction(record, names[which])?.with_last_answer_only(record)));
            }
            if let Some(request) = first_of(REQUESTS) {
                return each(&|which| self.requested(record, request, (names[which], &answers[which])));
            }
        }
        // A prompt that is there, but empty, is no sign that the answers hold it.
        let own = [self.prompt, "instruction"].into_iter().chain(REQUESTS);
        own.filter(|name| values::find(record.fields, name).is_some()).for_each(|name| record.lacks(name));
        match &answers {
            [Value::String(chosen), Value::String(rejected)]
                if self.options.prompt_field.is_none()
                    && let start @ 1.. = common_words(chosen, rejected) =>
            {
                Ok([chosen, rejected].map(|text| Transcript::Completion {
                    system: None,
                    prompt: text[..start].to_owned(),
                    completion: text[start..].to_owned(),
                }))
            }
            _ => Err(record.missing(self.prompt, PROMPT_FIELD, names)),
        }
    }

    /// Two chats whose shared prefix is the prompt.
    fn whole_chats(
        &self,
        record: &Record<'_>,
        chosen: &str,
        chats: &[Vec<Message>; 2],
    ) -> Result<[Transcript; 2], Refusal> {
        let same = chats[0].iter().zip(&chats[1]).take_while(|(left, right)| left == right).count();
        let is_answer = |&at: &usize| chats.iter().all(|chat| chat.get(at).is_some_and(|it| it.role() == "assistant"));
        let start = [same, same.saturating_sub(1)].into_iter().find(is_answer);
        let start =
            start.ok_or("\"chosen\" and \"rejected\" must be the same chat up to an answer of the assistant")?;
        // Many data sets repeat the prompt, and the chosen chat, in fields of their own.
        let is_repeated = |prompt: &Value| chats[0].iter().any(|message| Some(&*message.text()) == prompt.as_str());
        for name in [self.prompt, "instruction"].into_iter().chain(REQUESTS) {
            record.peek(name).filter(|prompt| is_repeated(prompt)).and_then(|_| record.take(name));
        }
        record.peek("messages").filter(|&all| Some(all) == record.peek(chosen)).and_then(|_| record.take("messages"));
        let after_start = |whole: &Vec<Message>| {
            let mut whole = whole.clone();
            whole[..start].iter_mut().for_each(|message| message.is_supervised = false);
            chat(record, whole).map(Transcript::Chat)
        };
        Ok([after_start(&chats[0])?, after_start(&chats[1])?])
    }
}

/// Uses the two answers' own scores, such as `score_chosen` and `score_rejected`, to see that they are the right way round.
fn check_scores(record: &Record<'_>) -> Result<(), Refusal> {
    for name in record.fields.keys().filter(|name| meaning::names_a_score(name)) {
        let twin = name.to_lowercase().replace(CHOSEN[0], REJECTED[0]);
        let score = |name| record.take(name).and_then(values::number);
        if !same_name(name, &twin) && matches!([score(name), score(&twin)], [Some(own), Some(other)] if own < other) {
            let (name, twin) = (quoted(name), quoted(&twin));
            return Err(format!("{name} is lower than {twin}; swap the two answers, or remove the record"));
        }
    }
    Ok(())
}

/// The length of the whole words that both texts start with, less the white space after them.
fn common_words(left: &str, right: &str) -> usize {
    let same: usize = left.chars().zip(right.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
    left[..same].trim_end_matches(|last: char| !last.is_whitespace()).trim_end().len()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::common_words;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(18), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_common_start_ends_after_the_last_shared_word(start in "[aé€ \n]{0,8}[aé]", gap in "[ \n]{1,3}", word in "[aé]{0,3}") {
            let [left, right] = ["x y", "é€"].map(|end| format!("{start}{gap}{word}{end}"));
            prop_assert_eq!(common_words(&left, &right), start.len());
        }
    }
}
