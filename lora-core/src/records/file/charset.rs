//! Decodes text as editors and spreadsheets save it.

use std::collections::BTreeSet;
use std::path::Path;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

use super::{FORMATS, Lines};
use crate::error::{Error, Result};
use crate::records::Warnings;
use crate::setting::ENCODING;
use crate::terminal::quoted;

/// The text with `\n` line ends and no byte-order mark, and the name of its encoding unless that is UTF-8.
pub(super) fn decode(
    path: &Path,
    bytes: Vec<u8>,
    given: Option<&str>,
    warnings: &mut Warnings,
) -> Result<(String, Option<String>)> {
    let stated = match (given, &bytes[..]) {
        (Some(label), _) => Some(by_label(label)?),
        (_, [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..]) => {
            return Err(Error::file(path, "is in UTF-32; save it as UTF-8"));
        }
        // The detector knows no UTF-16, in which a record's first characters have a zero in every other byte.
        (_, [1..=0x7f, 0, 1..=0x7f, 0, ..]) => Some(UTF_16LE),
        (_, [0, 1..=0x7f, 0, 1..=0x7f, ..]) => Some(UTF_16BE),
        _ => Encoding::for_bom(&bytes).map(|(encoding, _)| encoding),
    };
    let (mut text, name) = match (String::from_utf8(bytes), stated) {
        (Ok(text), stated) if stated.is_none_or(|encoding| encoding == UTF_8) => (text, None),
        (read, _) => {
            let bytes = read.map_or_else(|error| error.into_bytes(), String::into_bytes);
            let encoding = stated.unwrap_or_else(|| {
                let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
                detector.feed(&bytes, true);
                // Signs such as `£` and a few letters are too little to go by, so the detector is told to expect Western text.
                let letters = BTreeSet::from_iter(bytes.iter().filter(|&&byte| byte >= 0xc0));
                detector.guess((letters.len() <= 3).then_some(b"de"), Utf8Detection::Deny)
            });
            let (name, (text, is_damaged)) =
                (encoding.name().replace("windows", "Windows"), encoding.decode_without_bom_handling(&bytes));
            let line_at = |offset: Option<usize>| Lines::new(text.as_bytes()).at(offset.unwrap_or(0));
            if is_damaged && (stated.is_some() || !text.contains('\0')) {
                let message =
                    format!("this line is not {name}; save the file as UTF-8, or name its encoding with {ENCODING}");
                return Err(Error::at_line(path, line_at(text.find('\u{fffd}')), message));
            }
            if stated.is_none() {
                let line = Lines::new(&bytes).at(str::from_utf8(&bytes).err().map_or(0, |error| error.valid_up_to()));
                let sample = text.split('\n').nth(line - 1).unwrap_or_default();
                let word = sample.split(' ').position(|word| !word.is_ascii()).unwrap_or(0);
                let sample = quoted(sample.splitn(word + 1, ' ').last().unwrap_or_default());
                let warning = format!(
                    "is not UTF-8, so the file is read as {name}, which gives {sample}; if that is wrong, pass {ENCODING}"
                );
                warnings.add(format_args!("{}:{line}", path.display()), warning);
            }
            (text.into_owned(), Some(name))
        }
    };
    if let Some(offset) = text.find('\0') {
        let line = Lines::new(text.as_bytes()).at(offset);
        return Err(Error::at_line(path, line, format!("holds a zero byte, so is damaged or not text; {FORMATS}")));
    }
    if text.contains('\r') {
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    }
    // Files that were joined end to end have a mark at the start of each.
    if text.contains('\u{feff}') {
        text = text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n");
    }
    Ok((text, name))
}

/// The web's names for encodings, in Python's spellings too.
fn by_label(label: &str) -> Result<&'static Encoding> {
    let spellings = [label.to_owned(), label.replace('_', "-"), label.replace(['-', '_'], "").replace("sig", "")];
    spellings.iter().find_map(|label| Encoding::for_label_no_replacement(label.as_bytes())).ok_or_else(|| {
        Error::invalid(format!(
            "{ENCODING} {} is not known; try utf-8, windows-1250, latin1, shift_jis or gbk",
            quoted(label)
        ))
    })
}
