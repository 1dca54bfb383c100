//! The plugin logs in to a real API server as kubectl does.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::atomic::Ordering,
    thread,
};

use anyhow::Result;
use nodeport_lab::{Run, eventually};
use serde_json::{Value, json};

use crate::{
    bare::Bare,
    issuer::{self, Issuer},
};

/// Takes several requests, and a user who may list and create Services.
const QUESTION: &str = "nodeport wait 30061 --for free";
const ANSWER: &[&str] = &["can be allocated"];

/// The administrator's, with another user's credentials.
fn kubeconfig(lab: &Bare, user: Option<Value>) -> Result<Value> {
    let file = lab
        .host
        .sandbox()
        .outside(&lab.control_plane.server.kubeconfig);
    let mut config: Value = serde_json::from_slice(&fs::read(file)?)?;
    if let Some(user) = user {
        config["users"][0]["user"] = user;
    }
    Ok(config)
}

fn write(lab: &Bare, name: &str, config: &Value) -> Result<PathBuf> {
    lab.host.sandbox().write(name, config.to_string())
}

fn kubectl(lab: &Bare, kubeconfig: impl AsRef<Path>, line: &str) -> Result<Run> {
    let mut kubectl = lab.command("kubectl")?;
    kubectl.env("KUBECONFIG", kubeconfig.as_ref());
    Run::line(kubectl, line)
}

#[test]
fn an_oidc_token_is_refreshed_and_saved_so_that_kubectl_stays_logged_in() -> Result<()> {
    let lab = Bare::start(
        "kube-apiserver",
        &[
            &format!("--oidc-issuer-url={}", issuer::URL),
            &format!("--oidc-client-id={}", issuer::CLIENT),
            &format!("--oidc-ca-file={}", issuer::CERTIFICATE),
            "--oidc-username-prefix=-",
        ],
    )?;
    let issuer = Issuer::start(&lab.host)?;
    let grant = "create clusterrolebinding oidc --clusterrole=cluster-admin --user";
    lab.kubectl(&format!("{grant} {}", issuer::USER), "")?;
    let log_in = |lifetime, changes: &[(&str, &str)]| {
        let mut settings = json!({
            "idp-issuer-url": issuer::URL,
            "idp-certificate-authority": issuer::CERTIFICATE,
            "client-id": issuer::CLIENT,
            "client-secret": issuer::SECRET,
            "id-token": issuer.id_token(lifetime)?,
            "refresh-token": issuer.refresh_token(),
        });
        for &(key, value) in changes {
            settings[key] = value.into();
        }
        let user = json!({"auth-provider": {"name": "oidc", "config": settings}});
        write(&lab, "oidc", &kubeconfig(&lab, Some(user))?)
    };
    let ask = |file: &Path| kubectl(&lab, file, QUESTION);
    let kubectl_works =
        |file: &Path| kubectl(&lab, file, "auth whoami")?.expect(0, &[issuer::USER]);

    let file = log_in(3600, &[])?;
    eventually("the API server knows the issuer", || {
        ask(&file)?.expect(0, ANSWER)
    })?;
    assert_eq!(issuer.refreshes(), 0);

    // Commands that start together share one refresh, and the file that has the user gets it.
    log_in(-60, &[])?;
    let first = write(&lab, "first", &json!({"current-context": "lab"}))?;
    let list = PathBuf::from(format!("{}:{}", first.display(), file.display()));
    thread::scope(|scope| {
        let commands = [(); 3].map(|()| scope.spawn(|| ask(&list)?.expect(0, ANSWER)));
        (commands.into_iter())
            .try_for_each(|command| command.join().expect("it reports its errors"))
    })?;
    kubectl_works(&file)?;
    assert_eq!(issuer.refreshes(), 1);
    let mode = fs::metadata(lab.host.sandbox().outside(&file))?
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o600);

    // Tokens this short are due again at each request, so kubectl needs our last refresh token.
    issuer.lifetime.store(9, Ordering::SeqCst);
    ask(&log_in(-60, &[])?)?.expect(0, ANSWER)?;
    assert!(issuer.refreshes() > 2, "it kept a token that was due");
    kubectl_works(&file)?;
    ask(&log_in(-60, &[("client-secret", "")])?)?.expect(0, ANSWER)?;

    for (key, value, complaint) in [
        ("refresh-token", "spent", "(invalid_grant); log in again"),
        ("refresh-token", "", "has no refresh-token"),
        ("client-secret", "wrong", "invalid_client"),
        ("idp-certificate-authority", "", "certificate"),
    ] {
        let run = ask(&log_in(-60, &[(key, value)])?)?;
        run.expect(2, &["cannot refresh the OIDC token", complaint])?;
        assert!(!run.stderr.contains("API server"), "{run:?}");
    }
    Ok(())
}

#[test]
fn a_credential_plugin_is_run_and_is_named_when_it_is_missing_or_fails() -> Result<()> {
    let lab = Bare::borrow();
    let ask_with = |command: &str, script: &str| {
        let plugin = json!({
            "apiVersion": "client.authentication.k8s.io/v1",
            "interactiveMode": "Never",
            "command": command,
            "args": ["-c", script],
            "installHint": "Ask for\nthe cloud's tools",
        });
        let config = kubeconfig(&lab, Some(json!({"exec": plugin})))?;
        kubectl(&lab, write(&lab, "exec", &config)?, QUESTION)
    };
    let status = &kubeconfig(&lab, None)?["users"][0]["user"];
    let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status});
    ask_with("/bin/sh", &format!("echo '{credential}'"))?.expect(0, ANSWER)?;
    let missing = "credential plugin `cloud-login` was not found; Ask for the cloud's tools";
    ask_with("cloud-login", "")?.expect(2, &[missing])?;
    let failed = ask_with("/bin/sh", "echo a-secret; echo session over >&2; exit 3")?;
    assert!(!failed.stderr.contains("a-secret"), "{failed:?}");
    failed.expect(2, &["`/bin/sh` failed (exit status: 3) session over"])
}

#[test]
fn it_acts_as_another_user_and_group() -> Result<()> {
    let lab = Bare::borrow();
    let file = &lab.control_plane.server.kubeconfig;
    let ask = |flags: &str| kubectl(&lab, file, &format!("{QUESTION} {flags}"));
    ask("--as bob")?.expect(2, &[r#"User "bob" cannot"#])?;
    ask("--as bob --as-uid 7 --as-group a --as-group system:masters")?.expect(0, ANSWER)?;
    ask("--as-group system:masters")?.expect(2, &["pass --as"])
}

#[test]
fn a_list_of_kubeconfigs_is_merged_as_kubectl_merges_it() -> Result<()> {
    let lab = Bare::borrow();
    let whole = kubeconfig(&lab, None)?;
    let mut rest = kubeconfig(&lab, Some(json!({"token": "overruled"})))?;
    rest["clusters"][0]["cluster"]["certificate-authority"] = "api.crt".into();
    let users = json!({"current-context": "", "clusters": null, "users": whole["users"]});
    let list = format!(
        "{}::/run/lab/absent:{}",
        write(&lab, "users", &users)?.display(),
        write(&lab, "rest", &rest)?.display()
    );
    kubectl(&lab, &list, "auth whoami")?.expect(0, &["admin"])?;
    kubectl(&lab, &list, QUESTION)?.expect(0, ANSWER)?;
    kubectl(&lab, "/run/lab/absent", QUESTION)?.expect(2, &["no kubeconfig", "/run/lab/absent"])
}
