//! `ignis completions`.

mod support;

use support::{ends_with, ignis};

#[test]
fn each_shell_gets_the_subcommands_and_their_options() {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = ends_with(0, &mut ignis(&format!("completions {shell}"))).out;
        assert!(script.contains("status") && script.contains("keep-going"), "{shell}: {script}");
    }
}

#[test]
fn an_unknown_shell_gets_the_list_of_shells() {
    let errors = ends_with(2, &mut ignis("completions csh")).errors;
    assert!(errors.contains("bash, elvish, fish, powershell, zsh"), "{errors}");
}

#[cfg(target_os = "linux")]
#[test]
fn bash_completes_subcommands_options_and_values() {
    let program = r#"source <("$0" completions bash)
        COMP_WORDS=(ignis "$@") COMP_CWORD=$#
        _ignis ignis "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}""#;
    for (typed, expected) in [("be", "bench"), ("run --keep", "--keep-going"), ("bench all-r", "all-reduce")]
    {
        let mut bash = std::process::Command::new("bash");
        bash.args(["-c", program, env!("CARGO_BIN_EXE_ignis")]).args(typed.split(' '));
        assert_eq!(ends_with(0, &mut bash).out.trim(), expected);
    }
}
