//! Every misuse of a macro, with the message that it gets. `TRYBUILD=overwrite` rewrites the expected output.

use std::path::Path;

#[test]
fn misuse_is_a_compile_error_that_says_the_fix() {
    // trybuild copies the workspace's profile, and would spend minutes optimising macros and build scripts that it
    // runs once. Cargo finds this file above trybuild's project.
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("tests").join(".cargo");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("config.toml"), "[profile.dev.package.\"*\"]\nopt-level = 0\n").unwrap();

    trybuild::TestCases::new().compile_fail("ui/*.rs");
}
