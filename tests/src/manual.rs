//! Makes each Rust snippet of the README and the manual a doctest. `tests/docs/guides.py` runs the guides' whole programs.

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
    architectures: "docs/architectures.md",
    attributes: "docs/attributes.md",
    declaring: "docs/guides/declaring.md",
    library: "docs/library.md",
    released: "tests/src/released.md",
}

#[test]
fn every_page_with_a_snippet_is_tested() {
    let root = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    for folder in ["docs", "docs/guides"] {
        for entry in root.join(folder).read_dir().unwrap() {
            let page = format!("{folder}/{}", entry.unwrap().file_name().display());
            let text = std::fs::read_to_string(root.join(&page)).unwrap_or_default();
            let has_snippet = text.lines().any(|line| ["```rust", "```rust,no_run"].contains(&line));
            assert_eq!(PAGES.contains(&page.as_str()), has_snippet, "{page}");
        }
    }
}
