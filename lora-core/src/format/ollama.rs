//! The Modelfile that gives Ollama a model's prompt format.

use std::path::{Path, PathBuf};

use super::plain::ROUND_BREAK;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::setting::OLLAMA;
use crate::tokenizer::{Chat, Tokenizer};

/// Stand for the texts of a system prompt, a question, an answer and a second question.
const MARKS: [&str; 4] = ["\u{fdd1}", "\u{fdd2}", "\u{fdd3}", "\u{fdd4}"];

/// The text of a Modelfile for the GGUF files `from`: the format in Go's language and without tools, and the stop tokens.
pub(crate) fn modelfile(usage: &Usage, tokenizer: &Tokenizer, from: &[PathBuf]) -> Result<String> {
    let mut lines = from.iter().map(|file| Ok(format!("FROM {}", path_word(file)?))).collect::<Result<Vec<_>>>()?;
    let is_chat = tokenizer.has_chat_template() && !usage.is_plain();
    let system = usage.system.as_deref().filter(|_| is_chat || usage.has_system);
    // A Modelfile has no way to escape a quote, but a template has.
    let (stated, within) = if system.is_some_and(|text| text.contains('"')) { (None, system) } else { (system, None) };
    let template = if is_chat { chat_template(tokenizer, within)? } else { plain_template(usage, within) };
    lines.push(format!(r#"TEMPLATE """{template}""""#));
    lines.extend(stated.map(|system| format!(r#"SYSTEM """{system}""""#)));
    for id in tokenizer.stop_tokens(is_chat)? {
        let token = tokenizer.decode(&[id], false)?;
        lines.extend(
            (!token.is_empty() && !token.contains(['"', '\n', '\r'])).then(|| format!("PARAMETER stop \"{token}\"")),
        );
    }
    Ok(lines.join("\n") + "\n")
}

fn path_word(path: &Path) -> Result<String> {
    let text = path.to_str().filter(|text| !text.contains(|it: char| it == '"' || it.is_control()));
    let text =
        text.ok_or_else(|| Error::file(path, "has a name that a Modelfile cannot hold; choose one without quotes"))?;
    Ok(if text.contains(' ') { format!("\"{text}\"") } else { text.to_owned() })
}

/// `text` as an action that prints it, in which no brace or quote means anything.
fn literal(text: &str) -> String {
    let escaped = text.chars().map(|it| match it {
        '\n' => r"\n".to_owned(),
        _ if it.is_control() || r#""\{}"#.contains(it) => format!(r"\u{:04x}", u32::from(it)),
        _ => it.to_string(),
    });
    if text.is_empty() { String::new() } else { format!("{{{{ \"{}\" }}}}", String::from_iter(escaped)) }
}

/// Go's templates cannot tell how a text ends, so every prompt gets the whole ending.
fn plain_template(usage: &Usage, usual_system: Option<&str>) -> String {
    let (after, ending) = (literal(ROUND_BREAK), literal(&usage.ended("")));
    let usual = usual_system.map(|system| literal(system) + &after).unwrap_or_default();
    let system = format!("{{{{ if .System }}}}{{{{ .System }}}}{after}{{{{ else }}}}{usual}{{{{ end }}}}");
    let turns = match usage.has_history {
        true => format!(
            r#"eq .Role "user" }}}}{{{{ .Content }}}}{ending}{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{after}"#
        ),
        false => format!("eq (len (slice $.Messages $i)) 1 }}}}{{{{ .Content }}}}{ending}"),
    };
    let system = if usage.has_system { &system } else { "" };
    format!("{system}{{{{ range $i, $_ := .Messages }}}}{{{{ if {turns}{{{{ end }}}}{{{{ end }}}}")
}

/// Finds what the Jinja template writes around each text, by rendering short chats.
fn chat_template(tokenizer: &Tokenizer, usual_system: Option<&str>) -> Result<String> {
    let [system, question, answer, second] = MARKS;
    // Ollama puts the start token first by itself.
    let start = tokenizer.decode(&tokenizer.encode_start("")?, false)?;
    let around = |turns: &[(&str, &str)]| -> Result<Vec<String>> {
        let text = tokenizer.render_prompt(&Chat::new(turns.iter().copied()))?.unwrap_or_default();
        let mut parts = vec![text.strip_prefix(&start).unwrap_or(&text)];
        for (_, mark) in turns.iter().filter(|(_, text)| MARKS.contains(text)) {
            let split = parts.pop().and_then(|rest| rest.split_once(mark));
            let why = format!(
                "the chat template does not write each message once and in order, so Ollama cannot be given it; leave out {OLLAMA}"
            );
            parts.extend(<[&str; 2]>::from(split.ok_or_else(|| Error::invalid(why))?));
        }
        Ok(parts.into_iter().map(literal).collect())
    };
    let round = [("user", question), ("assistant", answer), ("user", second)];
    let plain = around(&Vec::from_iter(usual_system.map(|text| ("system", text)).into_iter().chain(round)))?;
    // Where the template takes no system prompt, that goes before the question.
    let led = around(&[("system", system), round[0]]).unwrap_or_else(|_| vec![plain[0].clone(), literal("\n\n")]);
    let ([opening, asked, answered, last], [before, after, ..]) = (&plain[..], &led[..]) else {
        unreachable!("each mark parts a text")
    };
    let is_last = "eq (len (slice $.Messages $i)) 1";
    Ok(format!(
        "{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{opening}{{{{ end }}}}\n\
         {{{{- range $i, $_ := .Messages }}}}\n\
         {{{{- if eq .Role \"user\" }}}}{{{{ .Content }}}}{{{{ if {is_last} }}}}{last}{{{{ else }}}}{asked}{{{{ end }}}}\n\
         {{{{- else if eq .Role \"assistant\" }}}}{{{{ .Content }}}}{{{{ if not ({is_last}) }}}}{answered}{{{{ end }}}}\n\
         {{{{- end }}}}{{{{ end }}}}"
    ))
}
