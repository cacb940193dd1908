//! Small workbooks that unpack to a great deal.

use std::io::{Cursor, Write};

use lora_tests::fixture;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use crate::support::{assert_mentions, examples, llama};

const STRINGS: &str = "xl/sharedStrings.xml";

/// Its rows each show one shared string of `length` letters twice.
fn workbook(length: usize, rows: usize) -> Vec<u8> {
    let row = |left, right| format!(r#"<row><c t="s"><v>{left}</v></c><c t="s"><v>{right}</v></c></row>"#);
    let sheet = format!("<worksheet><sheetData>{}{}</sheetData></worksheet>", row(0, 1), row(2, 2).repeat(rows));
    let strings = ["prompt", "completion", &"a".repeat(length)].map(|text| format!("<si><t>{text}</t></si>")).concat();
    let own = [
        (STRINGS, format!("<sst>{strings}</sst>")),
        ("xl/worksheets/sheet1.xml", "<worksheet><sheetData/></worksheet>".to_owned()),
        ("xl/worksheets/sheet2.xml", sheet),
    ];
    let mut original = ZipArchive::new(std::fs::File::open(fixture("data/pairs.xlsx")).unwrap()).unwrap();
    let mut written = ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..original.len() {
        let part = original.by_index(index).unwrap();
        if own.iter().all(|(name, _)| part.name_raw() != name.as_bytes()) {
            written.raw_copy_file(part).unwrap();
        }
    }
    for (name, xml) in own {
        written.start_file(name, SimpleFileOptions::default().compression_level(Some(1))).unwrap();
        written.write_all(xml.as_bytes()).unwrap();
    }
    written.finish().unwrap().into_inner()
}

#[test]
fn cells_that_repeat_a_long_string_meet_the_limit_before_they_take_memory() {
    let loaded = llama();
    assert_eq!(examples(&loaded.read("a.xlsx", workbook(2, 3))).len(), 3);
    assert_mentions(loaded.refusal("a.xlsx", workbook(1 << 20, 5000)), &["a.xlsx", "more than the limit of 4096 MiB"]);
}

#[test]
fn a_part_is_measured_whatever_size_it_states() {
    let mut bytes = workbook(17 << 20, 1);
    assert_mentions(llama().refusal("a.xlsx", &bytes), &["a.xlsx", "limit of 16 MiB in one cell"]);
    let mut archive = ZipArchive::new(Cursor::new(bytes.clone())).unwrap();
    let part = archive.by_name(STRINGS).unwrap();
    for size_at in [part.header_start() + 22, part.central_header_start() + 24] {
        bytes[size_at as usize..][..4].copy_from_slice(&100_u32.to_le_bytes());
    }
    assert_mentions(llama().refusal("a.xlsx", bytes), &["a.xlsx", "limit of 16 MiB in one cell"]);
}
