//! Rewrites a template's source, so that minijinja can run it.

/// Turns transformers' `generation` blocks into plain ones.
pub(super) fn prepare(source: &str) -> String {
    // Jinja reads every kind of line end as `\n`.
    let source = source.replace("\r\n", "\n");
    let (mut prepared, mut rest) = (String::new(), source.as_str());
    while let Some(at) = rest.find('{') {
        let (text, from_brace) = rest.split_at(at);
        let keyword = keyword(from_brace);
        let length = match from_brace.as_bytes().get(1) {
            Some(b'#') => from_brace.find("#}").map(|end| end + 2),
            Some(b'%') if keyword == "raw" => from_brace.find("endraw"),
            Some(b'%') => tag_length(from_brace, "%}"),
            Some(b'{') => tag_length(from_brace, "}}"),
            _ => Some(1),
        };
        let tag;
        (tag, rest) = from_brace.split_at(length.unwrap_or(from_brace.len()));
        prepared += text;
        match keyword {
            "generation" => prepared += &tag.replace(keyword, "if true"),
            "endgeneration" => prepared += &tag.replace(keyword, "endif"),
            _ => prepared += tag,
        }
    }
    prepared + rest
}

/// The first word of the block tag that `source` starts with. An expression has none.
fn keyword(source: &str) -> &str {
    let inside = source.strip_prefix("{%").unwrap_or_default().trim_start_matches(['-', '+']).trim_start();
    inside.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
}

/// Up to the first `end` that is in no string and no map.
fn tag_length(source: &str, end: &str) -> Option<usize> {
    let (mut quote, mut escaped, mut depth) = (None, false, 0_usize);
    for (at, c) in source.char_indices().skip(2) {
        match (quote, c) {
            (Some(_), _) if escaped => escaped = false,
            (Some(_), '\\') => escaped = true,
            (Some(open), _) => quote = (c != open).then_some(open),
            (None, '\'' | '"') => quote = Some(c),
            (None, _) if depth == 0 && source[at..].starts_with(end) => return Some(at + end.len()),
            (None, '{') => depth += 1,
            (None, '}') => depth = depth.saturating_sub(1),
            (None, _) => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::prepare;

    const PIECES: [[&str; 2]; 2] = [["{%- generation %}", "{%- if true %}"], ["{%endgeneration-%}", "{%endif-%}"]];
    const KEPT: [&str; 5] = [
        "it's a { generation é",
        "{# it's {% generation %} #}",
        r#"{{ "\"}}{% generation %}" }}"#,
        "{% set x = {'a': {'b': '%}{% generation %}'}} %}",
        "{% raw %}'{% generation %}{% endraw %}",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(23), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn only_generation_tags_change(picks in prop::collection::vec(0..7_usize, 0..12), junk in "[{}%#'\"\\\\é a-]{0,30}") {
            let side = |side: usize| String::from_iter(picks.iter().map(|&pick| PIECES.get(pick).map_or_else(|| KEPT[pick - 2], |it| it[side])));
            prop_assert_eq!(prepare(&(side(0) + &junk)), side(1) + &junk);
        }
    }
}
