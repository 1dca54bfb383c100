//! Trouble with a real API server, which Services go on changing in.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nodeport_lab::{kubernetes::ApiServer, ledger::Ledger, rig::Rig, *};
use serde_json::{Value, json};

use crate::{
    gateway::{Condition, Gateway},
    setup::*,
};

const ACCOUNT: &str = "agent";
/// More than a TLS handshake, and less than a list of Services.
const STALL_AFTER: usize = 3_000;

/// One story, since a control plane takes seconds to start and two of its waits take a minute.
#[test]
fn the_last_state_is_kept_through_api_trouble_and_the_maps_converge_after_it() -> Result<()> {
    let rig = Rig::new(Mode::Tc, LabOptions::default())?;
    let server = &rig.control_plane()?.server;
    issue_token(&rig, server)?;
    let stalling = Gateway::start(server, Condition::Stalling(STALL_AFTER))?;
    let stalled = agent_behind(&rig, &rig.nodes[1], &stalling)?;
    stalled.spawn(&[])?;
    eventually("a list has stalled", || {
        ensure!(stalling.stalled() > 0);
        Ok(())
    })?;
    stalling.set(Condition::Open);

    let gateway = Gateway::start(server, Condition::Open)?;
    let story = Story {
        agent: agent_behind(&rig, rig.node(), &gateway)?,
        rig: &rig,
        server,
        gateway,
    };
    story.agent.start(&[])?;
    Load::on(rig.paths(&Protocol::ALL)).survives(|_| {
        story.a_slow_server_prunes_nothing_early()?;
        story.too_many_requests()?;
        story.a_restart_hides_a_delete_and_the_token_is_rotated()
    })?;
    converges(server, &stalled).context("after a list that never ended")
}

struct Story<'a> {
    rig: &'a Rig,
    server: &'a ApiServer,
    gateway: Gateway,
    agent: Agent,
}

impl Story<'_> {
    fn add_service(&self, name: &str) -> Result<Service> {
        let service = Service::new(name, self.rig.fresh_node_port()).pods(self.rig.pods());
        self.server.api.apply(&service).map(|()| service)
    }

    fn a_slow_server_prunes_nothing_early(&self) -> Result<()> {
        self.agent.kill();
        self.add_service("while-slow")?;
        self.gateway
            .set(Condition::Slow(Duration::from_millis(600)));
        self.agent.start(&[])?;
        Ledger::of_api(&self.server.api)?.ensure_held_by(&self.agent)
    }

    fn too_many_requests(&self) -> Result<()> {
        let api = &self.server.api;
        let jail = jail();
        jail.iter()
            .try_for_each(|(path, object)| api.call("POST", path, Some(object)).map(drop))?;
        self.gateway.set(Condition::Open);
        eventually("the agent is turned away, and says so", || {
            let status = self.agent.status()?;
            if findings(&status, "source").concat().contains("429") {
                return Ok(());
            }
            self.gateway.cut();
            anyhow::bail!("{}", status["findings"])
        })?;
        self.add_service("while-throttled")?;
        api.call("DELETE", &format!("{}/jail", jail[1].0), None)?;
        converges(self.server, &self.agent)
    }

    fn a_restart_hides_a_delete_and_the_token_is_rotated(&self) -> Result<()> {
        let (api, doomed) = (&self.server.api, self.add_service("doomed")?);
        converges(self.server, &self.agent)?;
        let (last_state, listed) = (Ledger::of_api(api)?, self.last_list()?);
        self.gateway.set(Condition::Closed);
        self.gateway.cut();
        let (start, attempts) = (Instant::now(), self.gateway.attempts());

        // A restarted server remembers no event, so the watches cannot resume: 410 Gone.
        api.delete(&doomed)?;
        self.add_service("while-down")?;
        api.delete_object(&account())?;
        self.server.restart()?;
        last_state.ensure_held_by(&self.agent)?;
        // Three watches, each of which soon waits for seconds between attempts.
        let attempts = self.gateway.attempts() - attempts;
        let allowed = 3 * (6 + start.elapsed().as_secs() / 4);
        ensure!(attempts as u64 <= allowed, "{attempts} attempts");

        self.gateway.set(Condition::Open);
        wait_for_finding(&self.agent, "source", "Unauthorized")?;
        last_state.ensure_held_by(&self.agent)?;
        issue_token(self.rig, self.server)?;
        converges(self.server, &self.agent)?;
        ensure!(self.last_list()? != listed, "it never listed again");
        Ok(())
    }

    fn last_list(&self) -> Result<Value> {
        Ok(self.agent.status()?["agent"]["lastSyncUnixTime"].clone())
    }
}

fn converges(server: &ApiServer, agent: &Agent) -> Result<()> {
    let ledger = Ledger::of_api(&server.api)?;
    wait::within(5 * wait::PATIENCE, "the maps match the API", || {
        ledger
            .ensure_held_by(agent)
            // The wait may be a minute long, and each look starts processes.
            .inspect_err(|_| std::thread::sleep(Duration::from_millis(500)))
    })
}

fn account() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": ACCOUNT, "namespace": "default"},
    })
}

/// Makes the account, and puts a token for it where the kubeconfigs look, as a kubelet does.
fn issue_token(rig: &Rig, server: &ApiServer) -> Result<()> {
    server.api.apply_object(&account())?;
    server.api.apply_object(&json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": ACCOUNT},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "system:node-proxier"},
        "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": "default"}],
    }))?;
    let path = format!("/api/v1/namespaces/default/serviceaccounts/{ACCOUNT}/token");
    let issued = server.api.call("POST", &path, Some(&json!({"spec": {}})))?;
    let token = issued["status"]["token"].as_str().context("no token")?;
    rig.sandbox.write("token", token).map(drop)
}

fn agent_behind(rig: &Rig, node: &Node, gateway: &Gateway) -> Result<Agent> {
    let kubeconfig = json!({
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": ACCOUNT}}],
        "users": [{"name": ACCOUNT, "user": {"tokenFile": Path::new(Sandbox::DIR).join("token")}}],
        "clusters": [{"name": "lab", "cluster": {
            "server": format!("https://{}", gateway.address),
            "certificate-authority": rig.control_plane()?.certificate(),
        }}],
    });
    let name = format!("kubeconfig-{}", node.name());
    let source = Source::Kubeconfig(rig.sandbox.write(&name, kubeconfig.to_string())?);
    Ok(Agent::new(&node.namespace, source, Mode::Tc))
}

/// Has priority and fairness give the account no seats. Each object comes with its collection.
fn jail() -> [(&'static str, Value); 2] {
    let level = json!({
        "metadata": {"name": "jail"},
        "spec": {"type": "Limited", "limited": {
            "nominalConcurrencyShares": 0,
            "borrowingLimitPercent": 0,
            "limitResponse": {"type": "Reject"},
        }},
    });
    let schema = json!({
        "metadata": {"name": "jail"},
        "spec": {
            "priorityLevelConfiguration": {"name": "jail"},
            "matchingPrecedence": 2,
            "rules": [{
                "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"name": ACCOUNT, "namespace": "default"}}],
                "resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "clusterScope": true, "namespaces": ["*"]}],
            }],
        },
    });
    [
        (
            "/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations",
            level,
        ),
        ("/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas", schema),
    ]
}
