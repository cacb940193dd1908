//! The format as a chat template, for a model that leaves this project.

use super::plain::ROUND_BREAK;
use crate::config::{Format, Usage};
use crate::error::Result;
use crate::tokenizer::Tokenizer;

const IS_SYSTEM: &str = "in ['system', 'developer']";

/// Who will turn the template's text into tokens.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reader {
    Transformers,
    LlamaCpp,
}

/// The usual template, and that for chats with tools. `None` where the tokenizer's own serve.
pub(crate) fn exported_templates(
    usage: &Usage,
    tokenizer: &Tokenizer,
    reader: Reader,
) -> Result<Option<(String, Option<String>)>> {
    let [usual, for_tools] = tokenizer.template_sources();
    let thinking = usage.thinking.map(|it| {
        format!("{{%- if enable_thinking is not defined %}}{{%- set enable_thinking = {it} %}}{{%- endif %}}")
    });
    let content = |system| match tokenizer.takes_only_parts() {
        true => format!("[{{'type': 'text', 'text': {}}}]", literal(system)),
        false => literal(system),
    };
    let defaults =
        String::from_iter(usage.system.as_deref().map(content).map(default_system).into_iter().chain(thinking));
    Ok(match (usage.format, usual) {
        (Some(Format::Completion), _) => Some((plain(usage, tokenizer, reader)?, None)),
        (_, Some(usual)) if !defaults.is_empty() => {
            // The line break goes with the tag before it, so the template starts on a line of its own, as it did.
            let led = |template: &str| format!("{defaults}\n{template}");
            Some((led(usual), for_tools.map(led)))
        }
        _ => None,
    })
}

fn default_system(content: String) -> String {
    format!(
        "{{%- if not (messages and messages[0]['role'] {IS_SYSTEM}) %}}\
         {{%- set messages = [{{'role': 'system', 'content': {content}}}] + messages %}}{{%- endif %}}"
    )
}

/// Does what `Usage::ask_chat` does, and writes a last answer as training does.
fn plain(usage: &Usage, tokenizer: &Tokenizer, reader: Reader) -> Result<String> {
    let start = tokenizer.decode(tokenizer.start_tokens(), false)?;
    let end = tokenizer.end_token().ok().map(|end| tokenizer.decode(&[end], false)).transpose()?.unwrap_or_default();
    // SentencePiece puts a space before a text, but in transformers none after a start token in the text.
    let is_alike = |written: &str, text| {
        Ok::<_, crate::Error>(tokenizer.encode(&format!("{start}{written}"), false)? == tokenizer.encode_start(text)?)
    };
    let needs_space = reader == Reader::Transformers && !is_alike("a", "a")? && is_alike(" a", "a")?;
    let space = match needs_space {
        true if is_alike(" a", " a")? => "{{- '' if out.text.startswith(' ') else ' ' }}",
        true => "{{- ' ' }}",
        false => "",
    };
    let separator = usage.separator.as_deref().unwrap_or_default();
    let [start, end, ending, prompt_end, separator, answer_start, round_break] =
        [&start, &end, &usage.ended(""), &usage.prompt_end, separator, &usage.answer_start, ROUND_BREAK].map(literal);
    let default =
        usage.system.as_deref().filter(|_| usage.has_system).map(literal).map(default_system).unwrap_or_default();
    let (system, earlier) = (
        if usage.has_system { format!("text + {round_break}") } else { "''".to_owned() },
        if usage.has_history { "out.turns + " } else { "" },
    );
    Ok(format!(
        "{default}\
{{%- set out = namespace(system='', turns='', gap='', text='') %}}
{{%- for message in messages %}}
    {{%- set text = message['content'] or '' %}}
    {{%- if loop.first and message['role'] {IS_SYSTEM} %}}
        {{%- set out.system = {system} %}}
    {{%- elif message['role'] == 'user' %}}
        {{%- set rest = '' if text.endswith({ending}) else ({separator} if text.endswith({prompt_end}) else {ending}) %}}
        {{%- set out.turns = {earlier}text + rest %}}
        {{%- set out.gap = {answer_start} if (text + rest) == (text + rest).rstrip() else '' %}}
    {{%- elif loop.last and not add_generation_prompt %}}
        {{%- set out.turns = out.turns + (out.gap if text == text.lstrip() else '') + text + {end} %}}
    {{%- elif {has_history} %}}
        {{%- set out.turns = out.turns + text + {round_break} %}}
    {{%- endif %}}
{{%- endfor %}}
{{%- set out.text = out.system + out.turns %}}
{{{{- {start} }}}}{space}{{{{- out.text }}}}",
        has_history = usage.has_history
    ))
}

/// An expression for `text`, with only the escapes that every implementation of Jinja knows.
fn literal(text: &str) -> String {
    let escaped = |it: char| match it {
        '\n' => r"\n".to_owned(),
        '\r' => r"\r".to_owned(),
        '\\' | '\'' => format!(r"\{it}"),
        // Some look for the end of a tag without minding quotes, and some programs search a template for tags.
        '{' | '%' | '}' | '#' => format!("{it}' + '"),
        _ => it.to_string(),
    };
    format!("('{}')", String::from_iter(text.chars().map(escaped)))
}
