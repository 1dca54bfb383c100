//! The kernel objects behind an agent's pins.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{CommandExt, Namespace};

/// A map, program or link, by the id that the kernel gave it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BpfObject {
    /// As bpftool calls it.
    pub kind: String,
    pub id: u64,
}

impl BpfObject {
    pub fn ensure_gone(&self, namespace: &Namespace) -> Result<()> {
        let mut bpftool = namespace.command("bpftool")?;
        let shown = bpftool
            .args([&self.kind, "show", "id", &self.id.to_string()])
            .output()?;
        let complaint = String::from_utf8_lossy(&shown.stderr);
        ensure!(
            complaint.contains("No such file"),
            "{self:?} remains: {}{complaint}",
            String::from_utf8_lossy(&shown.stdout)
        );
        Ok(())
    }
}

/// Everything pinned at or below `path`, and the programs that its links hold.
pub(crate) fn objects_under(namespace: &Namespace, path: &Path) -> Result<Vec<BpfObject>> {
    let outside = namespace.sandbox().outside(path);
    let mut objects = Vec::new();
    if outside.is_dir() {
        for entry in fs::read_dir(outside)? {
            objects.extend(objects_under(namespace, &path.join(entry?.file_name()))?);
        }
        return Ok(objects);
    }
    let show = |kind| -> Result<(&str, Value)> {
        let mut bpftool = namespace.command("bpftool")?;
        let printed = bpftool
            .args(["--json", kind, "show", "pinned"])
            .arg(path)
            .read()?;
        Ok((kind, serde_json::from_str(&printed)?))
    };
    let shown = ["map", "link", "prog"]
        .into_iter()
        .find_map(|kind| show(kind).ok());
    let (kind, shown) = shown.with_context(|| format!("bpftool cannot show {}", path.display()))?;
    for (kind, field) in [(kind, "id"), ("prog", "prog_id")] {
        let kind = kind.to_owned();
        objects.extend(shown[field].as_u64().map(|id| BpfObject { kind, id }));
    }
    Ok(objects)
}
