//! A shell on a node of the lab, for the demonstration's commands and then for the user's.

use std::{
    fs::{self, Permissions},
    net::SocketAddr,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{Lab, Sandbox, tools};

/// The start-up file, in the sandbox's folder.
const PROFILE: &str = "home/.bashrc";

pub struct Shell<'a> {
    lab: &'a Lab,
}

impl<'a> Shell<'a> {
    pub fn on_first_node(lab: &'a Lab) -> Result<Self> {
        let sandbox = &lab.sandbox;
        sandbox.write(PROFILE, include_str!("profile.sh"))?;
        sandbox.write("home/example.yaml", example(lab))?;
        let curl = sandbox.write("bin/curl", include_str!("curl.sh"))?;
        let curl = sandbox.outside(curl);
        fs::set_permissions(&curl, Permissions::from_mode(0o755))?;
        symlink(tools::nodeport()?, curl.with_file_name("nodeport"))?;
        Ok(Self { lab })
    }

    /// Prints a command line and runs it.
    pub fn show(&self, line: &str) -> Result<()> {
        println!("$ {line}");
        let status = self.bash()?.args(["-c", line]).status()?;
        ensure!(status.success(), "`{line}` failed ({status})");
        Ok(())
    }

    /// Returns when the user leaves the shell.
    pub fn hand_to_user(&self, served: SocketAddr) -> Result<()> {
        println!(
            "This is a root shell on {node}; curl runs on the outside client. Try:

    curl {served}
    kubectl apply -f example.yaml && curl {address}:30081
    nodeport list
    bpftool map dump pinned $NODEPORT_PIN_DIR/backends
    kubectl delete service shop

The lab has no kubelet or controllers, so write EndpointSlices as example.yaml does.
Logs are in {logs}. `exit` removes the lab.
",
            node = self.lab.nodes[0].name(),
            address = served.ip(),
            logs = Sandbox::LOGS,
        );
        // Its status is only that of the user's last command.
        self.bash()?.status().context("cannot start bash").map(drop)
    }

    fn bash(&self) -> Result<Command> {
        let (node, agent) = (&self.lab.nodes[0], &self.lab.agents[0]);
        let dir = Path::new(Sandbox::DIR);
        let mut bash = node.namespace.command("bash")?;
        bash.env("HOME", dir.join("home"))
            .env("BASH_ENV", dir.join(PROFILE))
            .env("KUBECONFIG", &self.lab.control_plane()?.server.kubeconfig)
            .env("NODEPORT_PIN_DIR", agent.pin_dir())
            .env("NODEPORT_RUN_DIR", agent.run_dir())
            .env("LAB_NODE", node.name())
            .env("LAB_CLIENT", self.lab.client.namespace.path())
            .env("LAB_CURL", tools::require("curl")?);
        Ok(bash)
    }
}

fn example(lab: &Lab) -> String {
    let endpoints = lab.pods().map(|pod| {
        let (address, node) = (pod.addresses.v4, &pod.node_name);
        format!("  - {{addresses: [{address}], nodeName: {node}}}\n")
    });
    include_str!("example.yaml").to_owned() + &endpoints.collect::<String>()
}
