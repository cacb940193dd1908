//! A user's program as a reward. It gets the model's text on its standard input only, and no shell runs it.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::Answer;
use super::group::ProcessGroup;
use crate::error::{Error, Result};
use crate::format::ToolCall;
use crate::setting::REWARD_TIMEOUT;
use crate::terminal::quoted;

const MOST_OUTPUT_BYTES: u64 = 64 << 20;
const POLL: Duration = Duration::from_millis(2);

/// Runs the program once, with a line for each answer, and reads a line for each.
pub(super) fn run(words: &[String], answers: &[Answer<'_>], timeout: Duration) -> Result<Vec<Option<f64>>> {
    let output = exchange(words, answers, timeout).map_err(Error::invalid)?;
    rewards_in(&String::from_utf8_lossy(&output))
}

/// Files stand in for pipes, so a program that reads late, or never, cannot block this side.
fn exchange(words: &[String], answers: &[Answer<'_>], timeout: Duration) -> io::Result<Vec<u8>> {
    let (mut input, mut output) = (BufWriter::new(tempfile::tempfile()?), tempfile::tempfile()?);
    for answer in answers {
        let calls = answer.tool_calls().iter().map(ToolCall::to_json).collect();
        let own = [
            ("generated", answer.text().into()),
            ("generated_ids", answer.ids().into()),
            ("generated_reasoning", answer.reasoning().into()),
            ("generated_tool_calls", calls),
        ];
        let fields = answer.record().clone().into_iter().chain(own.map(|(name, value)| (name.to_owned(), value)));
        writeln!(input, "{}", Value::Object(fields.collect()))?;
    }
    let mut input = input.into_inner()?;
    input.rewind()?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).stdin(input).stdout(output.try_clone()?);
    let group = ProcessGroup::new();
    let cannot_start = |cause| io::Error::other(format!("cannot start {}: {cause}", quoted(&words[0])));
    wait(&mut group.spawn(&mut command).map_err(cannot_start)?, &group, &output, timeout)?;
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(MOST_OUTPUT_BYTES).read_to_end(&mut bytes).map(|_| bytes)
}

fn wait(child: &mut Child, group: &ProcessGroup, output: &File, timeout: Duration) -> io::Result<()> {
    let start = Instant::now();
    let why = loop {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(io::Error::other(format!("it ended with {status}"))),
            None if start.elapsed() > timeout => {
                break format!("it did not end within {timeout:?}; {REWARD_TIMEOUT} allows more");
            }
            None if output.metadata()?.len() > MOST_OUTPUT_BYTES => break "it wrote over 64 MiB".to_owned(),
            None => std::thread::sleep(POLL),
        }
    };
    group.kill(child).and(Err(io::Error::other(why)))
}

fn rewards_in(output: &str) -> Result<Vec<Option<f64>>> {
    let reward = |line: &str| {
        let parsed = serde_json::from_str::<Value>(line).ok();
        match parsed.as_ref().map(|value| value.get("reward").unwrap_or(value)) {
            Some(Value::Null) => Ok(None),
            Some(Value::Number(number)) => Ok(number.as_f64()),
            Some(&Value::Bool(truth)) => Ok(Some(truth.into())),
            _ => Err(Error::invalid(format!(
                "it wrote {}, but each line must be a finite number, null, or {{\"reward\": NUMBER}}",
                quoted(line)
            ))),
        }
    };
    output.lines().filter(|line| !line.trim().is_empty()).map(reward).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::rewards_in;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(18), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn rewards_are_read_in_both_forms_and_nothing_else_is(
            rewards in prop::collection::vec((prop::option::of(-1000..1000i32), any::<bool>()), 0..9), end in "\r?\n\n?", junk in "NaN|Infinity|None|\"1\"|1e999|\\{\\}|[a-e]{1,9}",
        ) {
            let expected = Vec::from_iter(rewards.iter().map(|&(eighths, _)| eighths.map(|it| f64::from(it) / 8.0)));
            let line = |(reward, &(_, is_bare)): (&Option<f64>, _)| format!("{}{end}", if is_bare { json!(reward) } else { json!({"why": 1, "reward": reward}) });
            let output = String::from_iter(expected.iter().zip(&rewards).map(line));
            prop_assert_eq!(rewards_in(&output).unwrap(), expected);
            prop_assert!(rewards_in(&(output + &junk)).is_err());
        }
    }
}
