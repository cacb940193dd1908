//! One odd cell never changes how the other labels are read.

use std::fs;

use lora_core::TaskName;
use lora_core::data::DataOptions;
use lora_tests::fixture;

use crate::support::{assert_mentions, assert_warns, examples};
use crate::targets::read;

pub(crate) fn case(name: &str) -> String {
    fs::read_to_string(fixture("cases/records").join(name)).unwrap()
}

/// The task and the targets of a table with these labels, or its refusal.
fn targets(delimiter: char, labels: &[&str]) -> Result<(TaskName, String), String> {
    let rows = String::from_iter(labels.iter().map(|label| format!("a{delimiter}\"{label}\"\n")));
    let found = read("a.csv", &format!("text{delimiter}label\n{rows}"), &DataOptions::default());
    let (task, dataset) = found.map_err(|error| error.to_string())?;
    Ok((task, examples(&dataset).concat().replace("[CLS] a [SEP] ", "")))
}

#[test]
fn a_decimal_comma_gives_a_number() {
    let (task, dataset) = read("a.csv", &case("decimal-comma.csv"), &DataOptions::default()).unwrap();
    assert_eq!(task, TaskName::Regress);
    assert_mentions(examples(&dataset).concat(), &["⟦4.5⟧", "⟦0.25⟧", "⟦3.75⟧"]);
    assert_warns(&dataset, &[]);
    assert_eq!(targets(';', &["3,800", "-1,5", "2"]), Ok((TaskName::Regress, "⟦3.8⟧⟦-1.5⟧⟦2⟧".into())));
}

#[test]
fn an_odd_label_is_an_error_at_its_row() {
    for (delimiter, labels, parts) in [
        (',', &["0.5", "1.5", "n/a", "2.5"][..], &["a.csv:4:", "needs a number"][..]),
        (',', &["0.5", "1.5", "high", "2.5"], &["a.csv:4:", "needs a number"]),
        (',', &["0", "1", "N/A", "1"], &["a.csv:4:", "missing value"]),
        (',', &["0", "1", "one", "1"], &["a.csv:4:", "`task` classify"]),
        (',', &["0", "1", "0.5", "1"], &["a.csv:4:", "`task` regress"]),
        (',', &["spam", "ham", "n/a", "ham"], &["a.csv:4:", "`task` classify"]),
        (',', &["5%", "7%", "9%"], &["a.csv:2:", "needs a number"]),
        (',', &["1.5", "2.5", "1,234.5"], &["a.csv:4:", "needs a number"]),
        (',', &["1,2", "3", "2,3"], &["a.csv:2:", "`task` regress or `task` multi-label"]),
        (',', &["1;2", "1", "2", "3"], &["a.csv:2:", "`task` multi-label or `task` classify"]),
        (',', &["news", "Art,News", "art"], &["a.csv:3:", "`task` multi-label or `task` classify"]),
        (',', &["art|music", "news|tv"], &["a.csv:2:", "`task` multi-label or `task` classify"]),
        (';', &["1,5", "2,5", "1.234"], &["a.csv:4:", "thousands"]),
        (',', &["[0,1,0]", "[1,1,0]", "[0,2,0]"], &["a.csv:4:", "a 0 or a 1"]),
    ] {
        assert_mentions(targets(delimiter, labels).unwrap_err(), parts);
    }
    assert_eq!(targets(',', &["1.0", "2.0", "3.5", "5.0"]).unwrap().0, TaskName::Regress);
}

#[test]
fn a_row_of_totals_is_no_record() {
    let table = |last: &str| read("a.csv", &format!("text,label\na,1.5\nb,2.25\n{last}\n"), &DataOptions::default());
    assert_mentions(table("Grand total:,3.75").unwrap_err(), &["a.csv:4:", "total of the others"]);
    assert_eq!(["total,1.25", "c,3.75"].map(|last| table(last).unwrap().1.len()), [3, 3]);
}

#[test]
fn a_text_with_no_tokens_is_reported() {
    let (_, dataset) = read("a.csv", "text,label\nмир и мир и мир,x\na,y\n", &DataOptions::default()).unwrap();
    assert_warns(&dataset, &[&["a.csv:2:", "no tokens for most of the text"]]);
}

#[test]
fn a_record_with_an_empty_label_is_skipped_wherever_it_stands() {
    for (labels, task, expected) in [
        (["", "spam", "ham"], TaskName::Classify, "⟦spam⟧⟦ham⟧"),
        (["0.5", " ", "2"], TaskName::Regress, "⟦0.5⟧⟦2⟧"),
        (["", "[0,1,1]", "[1,0,0]"], TaskName::MultiLabel, "⟦1, 2⟧⟦0⟧"),
    ] {
        assert_eq!(targets(',', &labels), Ok((task, expected.into())));
    }
    let file = "{\"text\": \"a\", \"label\": null}\n{\"text\": \"\", \"label\": 0}\n{\"text\": \"b\", \"label\": 1}";
    let (_, dataset) = read("a.jsonl", file, &DataOptions::default()).unwrap();
    assert_eq!((dataset.len(), dataset.stats().skipped()), (1, 2));
    assert_warns(
        &dataset,
        &[&["a.jsonl:1: skipped", "\"label\" is empty"], &["a.jsonl:2: skipped", "\"text\" is empty"]],
    );
}

#[test]
fn spellings_of_one_label_are_one_class() {
    assert_eq!(targets(',', &["pos", "Pos", "neg", "pos"]).unwrap().1, "⟦pos⟧⟦pos⟧⟦neg⟧⟦pos⟧");
    let spellings = ["né", "ne\u{301}", "né.", "ｎé", "né", "no"];
    assert_eq!(targets(',', &spellings).unwrap().1, "⟦né⟧".repeat(5) + "⟦no⟧");
    assert_eq!(targets(',', &["a", "A"]).unwrap().1, "⟦a⟧⟦A⟧");
}
