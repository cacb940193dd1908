//! Clips, and the tables that list them.

use std::fs;

use lora_core::data::{DataOptions, Dataset};
use lora_core::train::{Examples, Trainer};
use lora_core::{LoraConfig, LoraOps, Result};
use lora_tests::fixture;
use serde_json::{Value, json};

use crate::support::{Folder, Loaded, assert_mentions, assert_warns, examples};

/// A folder of one clip with these bytes.
fn one_clip(whisper: &Loaded, name: &str, bytes: &[u8]) -> Result<Dataset> {
    whisper.folder.write(format!("{name}-data/{name}"), bytes);
    whisper.folder.write(format!("{name}-data/metadata.csv"), format!("file_name,text\n{name},the cat\n"));
    whisper.open(whisper.folder.path(format!("{name}-data")), &DataOptions::default().language("en"))
}

/// Interleaved samples of 16 bits.
fn wav_of(rate: u32, channels: u32, samples: &[i16]) -> Vec<u8> {
    let format = [16, 1 + (channels << 16), rate, 2 * channels * rate, 0x10_0000 + 2 * channels].map(u32::to_le_bytes);
    let sound = Vec::from_iter(samples.iter().flat_map(|sample| sample.to_le_bytes()));
    let sizes = [36 + sound.len() as u32, sound.len() as u32].map(u32::to_le_bytes);
    [b"RIFF", &sizes[0][..], b"WAVEfmt ", &format.concat(), b"data", &sizes[1], &sound].concat()
}

/// Mono silence.
fn wav(rate: u32, samples: usize) -> Vec<u8> {
    wav_of(rate, 1, &vec![0; samples])
}

/// Its samples are even, so that the mean of two is exact.
fn tone(pitch: f32) -> Vec<i16> {
    (0..2400).map(|at| 2 * (4000.0 * (pitch * at as f32).sin()) as i16).collect()
}

fn loss_of(whisper: &Loaded, name: &str, bytes: &[u8]) -> f32 {
    whisper.loss(&one_clip(whisper, name, bytes).unwrap())
}

#[test]
fn every_format_and_rate_gives_the_same_sound() {
    let whisper = Folder::of("whisper").load();
    let loss_of = |name: &str, bytes: &[u8]| loss_of(&whisper, name, bytes);
    let loss = |name: &str| loss_of(name.rsplit('/').next().unwrap(), &fs::read(fixture("tasks").join(name)).unwrap());
    let (original, silence) = (loss("clips/0.flac"), loss_of("silence.wav", &wav(16_000, 2400)));
    for (name, share) in [
        ("float.wav", 0.01),
        ("slow.wav", 0.02),
        ("stereo.flac", 0.02),
        ("lossy.mp3", 0.2),
        ("../../data/audio/vorbis.ogg", 0.2),
        ("../../data/audio/flac.oga", 1e-6),
    ] {
        let found = loss(&format!("formats/{name}"));
        assert!(
            (found - original).abs() < share * (silence - original).abs(),
            "{name}: {found}, {original}, {silence}"
        );
    }
}

#[test]
fn a_clip_that_cannot_be_used_is_named() {
    let whisper = Folder::of("whisper").load();
    for (name, bytes, why) in [
        ("long.wav", wav(8000, 8001), "longer than the 1 seconds"),
        ("empty.wav", wav(8000, 0), "no audio"),
        ("cut.wav", wav(8000, 4000)[..3000].to_vec(), "ends before its audio does"),
        ("slow.wav", wav(1, 1), "rate of 1 Hz"),
        (
            "voice.ogg",
            fs::read(fixture("data/audio/opus.ogg")).unwrap(),
            "holds Opus, which cannot be decoded; convert",
        ),
        ("text.mp3", b"no sound at all".to_vec(), "replace or remove it"),
    ] {
        assert_mentions(one_clip(&whisper, name, &bytes).unwrap_err(), &[name, why]);
    }
}

#[test]
fn the_table_and_the_folder_must_agree() {
    let whisper = Folder::of("whisper").load();
    let open = |table: &str| {
        whisper.folder.write("data/metadata.csv", table);
        whisper.open(whisper.folder.path("data"), &DataOptions::default().language("English"))
    };
    ["a.wav", "b.wav", "more/c.wav"]
        .iter()
        .for_each(|name| _ = whisper.folder.write(format!("data/{name}"), wav(16_000, 99)));
    assert_mentions(
        whisper.open(whisper.folder.path("data"), &DataOptions::default()).unwrap_err(),
        &["a.wav", "metadata.csv"],
    );
    let dataset = open("File Name;Text;language\na.wav;one;de\nmore\\c.wav;two;\n").unwrap();
    assert_mentions(
        dataset.preview(2).unwrap(),
        &["⟦<|de|><|transcribe|><|notimestamps|>one<|endoftext|>⟧", "c.wav ⟦<|en|>"],
    );
    assert_warns(&dataset, &[&["b.wav", "no record names it"]]);
    assert_mentions(open("file_name,text\na.wav,one\nd.wav,two\n").unwrap_err(), &["metadata.csv:3:", "\"d.wav\""]);
    assert_mentions(open("file_name,said\na.wav,one\n").unwrap_err(), &["`text_field` said"]);
    assert_mentions(open("path,locale,up_votes\na.wav,en,2\n").unwrap_err(), &["add each audio file's transcript"]);
    assert_mentions(open("file_name,text,start\na.wav,one,0\na.wav,two,0.5\n").unwrap_err(), &["csv:3", "read whole"]);
    let blank = open("file_name,text\na.wav,one\nb.wav, \nmore/c.wav,\n").unwrap();
    assert_eq!(blank.len(), 1);
    assert_mentions(blank.stats(), &["1 audio file", "2 skipped"]);
    assert_warns(&blank, &[&["metadata.csv:3", "blank, so the audio file is skipped", "2 records"]]);
    assert_mentions(
        open(&format!("file_name,text\na.wav,{}\n", "one ".repeat(50))).unwrap_err(),
        &["metadata.csv:2", "at most 40"],
    );
}

#[test]
fn an_inverted_channel_does_not_cancel_the_speech() {
    let (whisper, speech, other) = (Folder::of("whisper").load(), tone(0.2), tone(0.7));
    let mono = |samples: &[i16]| loss_of(&whisper, "mono.wav", &wav_of(16_000, 1, samples));
    let stereo = |frame: fn(i16, i16) -> [i16; 2]| {
        let frames = speech.iter().zip(&other).flat_map(|(&speech, &other)| frame(speech, other));
        loss_of(&whisper, "stereo.wav", &wav_of(16_000, 2, &Vec::from_iter(frames)))
    };
    assert_ne!(mono(&speech), mono(&[0; 2400]));
    assert_eq!(stereo(|speech, _| [speech, -speech]), mono(&speech));
    assert_eq!(stereo(|speech, _| [-speech / 2, speech / 2 * 3]), mono(&speech));
    let mean = Vec::from_iter(speech.iter().zip(&other).map(|(speech, other)| (speech - other) / 2));
    assert_eq!(stereo(|speech, other| [speech, -other]), mono(&mean));
}

#[test]
fn a_wav_from_a_pipe_is_read_to_its_end() {
    let (whisper, whole) = (Folder::of("whisper").load(), wav_of(16_000, 1, &tone(0.2)));
    for lengths in [[0, 0], [36, 0], [u32::MAX; 2], [0x7fff_f024, 0x7fff_f000], [0, 4800]] {
        let mut piped = whole.clone();
        piped[4..8].copy_from_slice(&lengths[0].to_le_bytes());
        piped[40..44].copy_from_slice(&lengths[1].to_le_bytes());
        assert_eq!(loss_of(&whisper, "piped.wav", &piped), loss_of(&whisper, "whole.wav", &whole), "{lengths:?}");
    }
}

#[test]
fn common_voice_is_read_as_it_is_published() {
    let whisper = Folder::of("whisper").load();
    let table = |name: &str, rows: &[(&str, &str)]| {
        let rows = rows.iter().map(|(clip, said)| format!("ab12\t{clip}.wav\t{said}\t2\t0\tthirties\tmale\t\tde\t\n"));
        let header = "client_id\tpath\tsentence\tup_votes\tdown_votes\tage\tgender\taccents\tlocale\tsegment\n";
        whisper.folder.write(format!("cv/{name}.tsv"), header.to_owned() + &String::from_iter(rows))
    };
    ["a", "b", "c"].iter().for_each(|clip| _ = whisper.folder.write(format!("cv/clips/{clip}.wav"), wav(16_000, 99)));
    let said = |path| {
        let dataset = whisper.open(path, &DataOptions::default()).unwrap();
        assert!(dataset.warnings().iter().all(|it| it.contains("has the splits")), "{:?}", dataset.warnings());
        let text = |it: &String| {
            it.split_once("⟦<|de|><|transcribe|><|notimestamps|>").unwrap().1.replace("<|endoftext|>⟧", "")
        };
        Vec::from_iter(examples(&dataset).iter().map(text))
    };
    table("validated", &[("a", "one"), ("b", "say \"two\"")]);
    let rejected = table("invalidated", &[("c", "wrong")]);
    whisper.folder.write("cv/clip_durations.tsv", "clip\tduration[ms]\na.wav\t6\n");
    assert_eq!(said(whisper.folder.path("cv")), ["one", "say \"two\""]);
    assert_eq!(said(rejected), ["wrong"]);
    table("train", &[("a", "one")]);
    assert_eq!(said(whisper.folder.path("cv")), ["one"]);
    table("dev", &[("b", "two")]);
    assert_eq!([said(whisper.folder.path("cv")), said(whisper.folder.path("cv:dev"))], [["one"], ["two"]]);
}

#[test]
fn the_language_and_the_task_are_those_of_transformers() {
    let prompt = |settings: Value, language: Option<&str>| {
        let set =
            |folder: Folder, (key, value): (&String, &Value)| folder.set("generation_config.json", key, value.clone());
        let whisper = settings.as_object().unwrap().iter().fold(Folder::of("whisper"), set).load();
        whisper.folder.write("a.wav", wav(16_000, 99));
        let options = language.into_iter().fold(DataOptions::default(), DataOptions::language);
        whisper.read_with("a.csv", "file_name,text\na.wav,one\n", &options).map(|it| examples(&it).concat())
    };
    let forced = json!([[1, 3], [2, 4], [3, 6]]);
    for (settings, language, expected) in [
        (json!({}), Some("German"), "<|de|><|transcribe|>"),
        (json!({"language": "german", "task": "translate"}), None, "<|de|><|translate|>"),
        (json!({"language": "<|de|>"}), Some("english"), "<|en|><|transcribe|>"),
        (json!({"forced_decoder_ids": forced}), None, "<|de|><|translate|>"),
        (json!({"forced_decoder_ids": forced, "language": "en"}), None, "<|en|><|transcribe|>"),
    ] {
        assert_mentions(prompt(settings, language).unwrap(), &[&format!("⟦{expected}<|notimestamps|>one")]);
    }
    assert_mentions(prompt(json!({}), Some("Haitian Creole")).unwrap_err(), &["no language \"Haitian Creole\""]);
    assert_mentions(prompt(json!({"language": "elvish"}), None).unwrap_err(), &["generation_config.json", "elvish"]);
    assert_mentions(prompt(json!({"task": "sing"}), None).unwrap_err(), &["\"sing\"", "transcribe or translate"]);
}

#[test]
fn clips_in_several_languages_are_not_all_given_one() {
    let (mut whisper, options) = (Folder::of("whisper").load(), DataOptions::default());
    whisper.folder.write("a.wav", wav_of(16_000, 1, &tone(0.2).repeat(6)));
    whisper.folder.write("b.wav", wav(16_000, 99));
    let named = whisper.read("named.csv", "file_name,text,language\na.wav,a,en\nb.wav,a,de\n");
    whisper.model.inject(&LoraConfig::new(8, 16.0, None).targets(["all-linear", "proj_out"]).seed(0)).unwrap();
    let examples = Examples::from_dataset(&named, false);
    Trainer::new().lr(0.01).steps(60).train(&mut whisper.model, &examples, |_| ()).unwrap();

    let mixed = whisper.read_with("mixed.csv", "file_name,text\na.wav,a\nb.wav,a\n", &options);
    assert_mentions(mixed.unwrap_err(), &["\"de\"", "\"en\"", "give each record a \"language\""]);
    assert_warns(&whisper.read("one.csv", "file_name,text\nb.wav,a\n"), &[&["of the audio for \"de\""]]);
}
