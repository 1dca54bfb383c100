//! Quotas, webhooks and rights. Each takes effect a moment after it is stored.

use anyhow::Result;
use nodeport_lab::Cluster;
use serde_json::json;

use crate::fixture::Fixture;

/// A namespace that allows `limit` node ports. No controller runs to fill in the quota's status.
pub fn add_quota(namespace: &str, limit: &str) -> Result<()> {
    let lab = Fixture::shared();
    lab.add_namespace(namespace)?;
    let hard = json!({"services.nodeports": limit});
    let mut quota = lab.api().apply_object(&json!({
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"namespace": namespace, "name": "ports"},
        "spec": {"hard": hard},
    }))?;
    quota["status"] = json!({"hard": hard, "used": {"services.nodeports": "0"}});
    let path = format!("/api/v1/namespaces/{namespace}/resourcequotas/ports/status");
    lab.api().call("PUT", &path, Some(&quota)).map(drop)
}

/// Lets `user` list and create Services in one namespace.
pub fn grant(user: &str, namespace: &str) -> Result<()> {
    let lab = Fixture::shared();
    lab.kubectl(
        &format!("-n {namespace} create role {user} --verb=list,create --resource=services"),
        "",
    )?;
    lab.kubectl(
        &format!("-n {namespace} create rolebinding {user} --role={user} --user={user}"),
        "",
    )
    .map(drop)
}

/// A namespace in which the webhook `guard.example.com` fails every new Service.
pub fn add_webhook(namespace: &str) -> Result<()> {
    let lab = Fixture::shared();
    lab.add_namespace(namespace)?;
    lab.api().apply_object(&json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": namespace},
        "webhooks": [{
            "name": "guard.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            // Nothing listens there, in the lab's own network.
            "clientConfig": {"url": "https://127.0.0.1:9/"},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["services"]}],
        }],
    })).map(drop)
}

/// A namespace in which an admission policy denies every new Service with this message.
pub fn add_denial(namespace: &str, message: &str) -> Result<()> {
    let lab = Fixture::shared();
    lab.add_namespace(namespace)?;
    let object = |kind: &str, spec| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": namespace}, "spec": spec});
    let policy = json!({
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["services"]}],
        },
        "validations": [{"expression": "false", "message": message}],
    });
    let path = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
    lab.api().call(
        "POST",
        path,
        Some(&object("ValidatingAdmissionPolicy", policy)),
    )?;
    let binding = json!({"policyName": namespace, "validationActions": ["Deny"]});
    lab.api()
        .apply_object(&object("ValidatingAdmissionPolicyBinding", binding))
        .map(drop)
}
