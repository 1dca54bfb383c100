//! A firewall rule that lasts as long as its value.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;

use crate::{Namespace, Pod};

pub struct Blockage {
    namespace: Namespace,
    table: String,
}

impl Blockage {
    /// `rule` goes into a chain of its own on that hook.
    pub fn new(namespace: &Namespace, hook: &str, rule: &str) -> Result<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let table = format!("inet blockage{}", NEXT.fetch_add(1, Ordering::Relaxed));
        namespace.nft(&format!(
            "table {table} {{ chain own {{ type filter hook {hook} priority -10; {rule}; }}; }}"
        ))?;
        let namespace = namespace.clone();
        Ok(Self { namespace, table })
    }

    /// The pod drops whatever comes to this port.
    pub fn black_hole(pod: &Pod, port: u16) -> Result<Self> {
        let rule = format!("meta l4proto {{ tcp, udp }} th dport {port} drop");
        Self::new(&pod.namespace, "input", &rule)
    }
}

impl Drop for Blockage {
    fn drop(&mut self) {
        // Whatever comes next notices a rule that has stayed.
        let _ = self.namespace.nft(&format!("delete table {}", self.table));
    }
}
