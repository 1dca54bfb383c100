//! How the commands behave in a shell: pipes, completion, and text that others wrote.

use std::{io, process::Command};

use anyhow::{Result, ensure};
use nodeport_lab::{Cluster, CommandExt, Run, Service, eventually, tools};

use crate::{
    fixture::{Fixture, documents, service},
    policy::add_denial,
};

#[test]
fn a_closed_pipe_changes_nothing_but_the_output() -> Result<()> {
    let lab = Fixture::shared();
    lab.serve(&Service::new("web-44", 30044))?;
    for line in [
        "list",
        "list -o json",
        "explain 30044",
        "wait 30044 --for programmed",
        "audit",
        "completions zsh",
        "--help",
    ] {
        let (_, writer) = io::pipe()?;
        let mut command = lab.agent.command(&[])?;
        let output = command.args(line.split(' ')).stdout(writer).output()?;
        // The other tests give an audit things to find.
        let has_finding = line == "audit" && output.status.code() == Some(1);
        assert!(
            (output.status.success() || has_finding) && output.stderr.is_empty(),
            "{line}: {output:?}"
        );
    }
    Ok(())
}

#[test]
fn a_denial_is_unknown_and_its_text_cannot_steer_the_terminal() -> Result<()> {
    let lab = Fixture::shared();
    // It also imitates the allocator's refusal.
    add_denial(
        "denied",
        "a\u{1b}[2J\u{9b}b 30045: provided port is already allocated",
    )?;
    // Outside the audit's range, so that it has a finding whatever the other tests have done.
    lab.api().apply_object(&service("web-43", &[30043]))?;
    let manifest = documents(&[service("denied/web", &[30045])]);
    for (line, status, phrase) in [
        ("explain 30045", 2, "unknown"),
        ("wait 30045 --for free --timeout 0s", 2, "unknown"),
        ("audit --node-port-range 30045-30045", 1, "leaked ports"),
        ("check -f - --strict", 1, "unknown"),
    ] {
        for format in ["table", "json"] {
            let run = eventually("the policy applies", || {
                let mut command = lab.nodeport()?;
                command
                    .args(line.split(' '))
                    .args(["-n", "denied", "-o", format]);
                let run = Run::of(&mut command, &manifest)?;
                run.expect(status, &[phrase, "[2J"])?;
                Ok(run)
            })?;
            let printed = run.stdout + &run.stderr;
            ensure!(
                !printed.contains(['\u{1b}', '\u{9b}']),
                "{line}: {printed:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn bash_completes_commands_and_values() -> Result<()> {
    let script = Command::new(tools::nodeport()?)
        .args(["completions", "bash"])
        .read()?;
    let complete = |words: &str| {
        let ask = format!(
            r#"COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _nodeport nodeport "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        Command::new("bash").feed(&format!("{script}\n{ask}\n"))
    };
    assert_eq!(complete("nodeport ex")?, "explain\n");
    assert_eq!(complete("nodeport wait 30080 --for p")?, "programmed\n");
    Ok(())
}

#[test]
fn the_plugin_completes_under_its_own_name() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for name in ["kubectl-nodeport", "kubectl_complete-nodeport"] {
        std::os::unix::fs::symlink(tools::nodeport()?, folder.path().join(name))?;
    }
    let script = Command::new(folder.path().join("kubectl-nodeport"))
        .args(["completions", "bash"])
        .read()?;
    let ask = r#"COMP_WORDS=(kubectl-nodeport wait 30080 --for p); COMP_CWORD=4
        $(complete -p kubectl-nodeport | grep -o '_kubectl[^ ]*') kubectl-nodeport p --for; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        Command::new("bash").feed(&format!("{script}\n{ask}\n"))?,
        "programmed\n"
    );

    let mut kubectl = Command::new(tools::require("kubectl")?);
    kubectl
        .env("PATH", folder.path())
        .env("HOME", folder.path())
        .env_remove("KUBECONFIG");
    let offered = kubectl
        .args(["__complete", "nodeport", "flows", "--state", "un"])
        .read()?;
    assert_eq!(offered, "unanswered\n:4\n");
    Ok(())
}
