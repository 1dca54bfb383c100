//! The files that deploy and package nodeport: generates those that follow from others, and lints them all.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use nodeport_build::workspace_root;
use nodeport_lab::{
    image,
    tools::{self, KUBERNETES_VERSION},
};
use serde_json::Value;

use crate::{
    cargo::Artifacts,
    process::{Run, step},
    setup,
};

const CHART: &str = "deploy/chart";
const HEADER: &str =
    "# Generated from deploy/chart by `cargo xtask manifest`. See docs/install.md.\n";

/// Each file, and the templates that it is made of. The second has a folder of its own, so that
/// `kubectl apply -f deploy` does not remove what it installs.
const MANIFESTS: [(&str, &[&str]); 2] = [
    (
        "deploy/nodeport.yaml",
        &["rbac.yaml", "daemonset.yaml", "monitoring.yaml"],
    ),
    ("deploy/uninstall/nodeport.yaml", &["uninstall.yaml"]),
];

pub fn write_manifests() -> Result<()> {
    setup::shipping::helm()?;
    write_schema_of_flags()?;
    for (file, templates) in MANIFESTS {
        fs::write(workspace_root().join(file), render(templates)?)?;
        println!("{file}");
    }
    Ok(())
}

fn write_schema_of_flags() -> Result<()> {
    setup::bpf_toolchain()?;
    // With a test selected, this is the binary that the tests have built already.
    let built = Artifacts::build(&["--bin=nodeport", "--test=shipping"])?;
    let flags = (Command::new(built.binary("nodeport")?).arg("flag-schema")).read()?;
    let name = format!("{CHART}/values.schema.json");
    let file = workspace_root().join(&name);
    let mut schema: Value = serde_json::from_str(&fs::read_to_string(&file)?)?;
    schema["properties"]["flags"] = serde_json::from_str(&flags)?;
    fs::write(file, format!("{schema:#}\n"))?;
    println!("{name}");
    Ok(())
}

pub fn lint() -> Result<()> {
    setup::shipping::linters()?;
    step("Checking the chart and the manifests");
    tool("helm")?
        .args(["lint", "--quiet", "--strict", CHART])
        .run()?;
    for (file, templates) in MANIFESTS {
        let rendered = render(templates)?;
        ensure!(
            fs::read_to_string(workspace_root().join(file))? == rendered,
            "{file} differs from the chart: run `cargo xtask manifest`"
        );
        ensure!(
            rendered.contains(&format!("image: \"{}\"", image::NODEPORT)),
            "the chart does not name {}: update {CHART}/Chart.yaml",
            image::NODEPORT
        );
    }

    step("Checking the dependencies' licences and sources");
    tool("cargo-deny")?
        .args(["--workspace", "--locked", "check", "licenses", "sources"])
        .run()?;

    step("Checking the scripts, the workflows and the Vagrantfile");
    let scripts = [
        ".ci/run",
        "tests/src/kubelet/node.sh",
        "vagrant/provision.sh",
        "xtask/src/setup/qemu.sh",
    ];
    tool("shellcheck")?.args(scripts).run()?;
    tool("actionlint")?
        .args(["release", "test"].map(|name| format!(".github/workflows/{name}.yml")))
        .run()?;
    let home = tempfile::tempdir()?;
    tool("vagrant")?
        .arg("validate")
        .current_dir(workspace_root().join("vagrant"))
        .env("VAGRANT_DEFAULT_PROVIDER", "libvirt")
        .env("VAGRANT_CHECKPOINT_DISABLE", "1")
        .env("VAGRANT_HOME", home.path())
        .env("VAGRANT_DOTFILE_PATH", home.path().join("project"))
        .run()
}

fn tool(program: &str) -> Result<Command> {
    let mut command = Command::new(tools::require(program)?);
    command.current_dir(workspace_root());
    Ok(command)
}

fn render(templates: &[&str]) -> Result<String> {
    let rendered = tool("helm")?
        .args(["template", "nodeport", CHART, "--namespace=kube-system"])
        .arg("--set=uninstall.enabled=true")
        .args(["--kube-version", KUBERNETES_VERSION])
        .args(
            templates
                .iter()
                .map(|name| format!("--show-only=templates/{name}")),
        )
        .read()?;
    // Argo CD and the like would act on the hook annotations. Helm's versions differ in blank lines.
    let is_for_helm = |line: &str| {
        ["# Source: ", "  annotations:", "    helm.sh/hook"]
            .iter()
            .any(|start| line.starts_with(start))
    };
    let kept = rendered
        .lines()
        .filter(|line| !line.is_empty() && !is_for_helm(line));
    Ok(kept.fold(HEADER.to_owned(), |text, line| text + line + "\n"))
}
