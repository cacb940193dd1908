//! The modules whose names in transformers are not their checkpoint's.

/// The modules that transformers 5 renames as it loads: the start of their paths, and each replacement in turn.
/// A `*` stands for an index.
const RENAMED: [(&str, &[(&str, &str)]); 3] = [
    (
        "segformer.",
        &[
            ("encoder.patch_embeddings.*", "stages.*.patch_embeddings"),
            ("encoder.block.*", "stages.*.blocks"),
            ("encoder.layer_norm.*", "stages.*.layer_norm"),
            ("self.query", "q_proj"),
            ("self.key", "k_proj"),
            ("self.value", "v_proj"),
            ("self.sr", "sequence_reduction.sequence_reduction"),
            ("self.layer_norm", "sequence_reduction.layer_norm"),
            ("output.dense", "o_proj"),
            ("dense1", "fc1"),
            ("dense2", "fc2"),
            ("layer_norm_1", "layernorm_before"),
            ("layer_norm_2", "layernorm_after"),
        ],
    ),
    ("decode_head.linear_c.", &[("linear_c", "linear_projections")]),
    (
        "vit.encoder.layer.",
        &[
            ("encoder.layer", "layers"),
            ("attention.query", "q_proj"),
            ("attention.key", "k_proj"),
            ("attention.value", "v_proj"),
            ("attention.output.dense", "attention.o_proj"),
            ("intermediate.dense", "mlp.fc1"),
            ("output.dense", "mlp.fc2"),
        ],
    ),
];

/// The module that transformers makes of the checkpoint's `path`, if it has another name.
pub(crate) fn renamed_by_transformers(path: &str) -> Option<String> {
    let (_, renames) = RENAMED.iter().find(|(start, _)| path.starts_with(start))?;
    let mut parts = Vec::from_iter(path.split('.'));
    for (old, new) in *renames {
        let old = Vec::from_iter(old.split('.'));
        let is_old = |found: &[&str]| found.iter().zip(&old).all(|(found, old)| found == old || *old == "*");
        if let Some(start) = parts.windows(old.len()).position(is_old) {
            let index = parts[start + old.len() - 1];
            parts.splice(start..start + old.len(), new.split('.').map(|part| if part == "*" { index } else { part }));
        }
    }
    Some(parts.join(".")).filter(|renamed| renamed != path)
}
