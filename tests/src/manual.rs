//! Makes each Rust snippet of the README and the manual a doctest.

macro_rules! pages {
    ($($module:ident: $path:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../", $path))]
            mod $module {}
        )*

        #[cfg(test)]
        const PAGES: &[&str] = &[$($path),*];
    };
}

pages! {
    readme: "README.md",
    adapters: "docs/adapters.md",
    answers: "docs/answers.md",
    architectures: "docs/architectures.md",
    attributes: "docs/attributes.md",
    candle_lora: "docs/candle-lora.md",
    changelog: "docs/changelog.md",
    code: "docs/code.md",
    command: "docs/command.md",
    converting: "docs/converting.md",
    data: "docs/data.md",
    declaring: "docs/declaring.md",
    expand: "docs/expand.md",
    images: "docs/images.md",
    interop: "docs/interop.md",
    judging: "docs/judging.md",
    lora_files: "docs/lora-files.md",
    machines: "docs/machines.md",
    models: "docs/models.md",
    performance: "docs/performance.md",
    preferences: "docs/preferences.md",
    prompt_format: "docs/prompt-format.md",
    serving: "docs/serving.md",
    tasks: "docs/tasks.md",
    training: "docs/training.md",
}

#[test]
fn every_page_is_tested_and_linked_from_the_readme() {
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs")).unwrap() {
        let page = format!("docs/{}", entry.unwrap().file_name().display());
        assert!(PAGES.contains(&page.as_str()), "add {page} to the pages above");
        assert!(include_str!("../../README.md").contains(&format!("]({page})")), "link {page} from the README");
    }
}
