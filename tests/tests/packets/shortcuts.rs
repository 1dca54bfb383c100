//! The copies of busy flows' entries.

use anyhow::{Context, Result};
use nodeport_common::{SHORTCUT_FLOW_WORDS, TUPLE_WORDS};
use nodeport_lab::{Family, eventually};

use crate::{
    frame::{Step, Transport},
    rig::*,
};

/// Further than a reset may be from the last acknowledgement.
const UPLOADED: u32 = 1 << 20;

/// Sends replies until they have a shortcut, and returns its index.
fn shortcut_of_replies(rig: &Rig, case: Case) -> Result<u32> {
    let key = ingress_key(case.remote_pod(), case.masquerade(), case.transport);
    let key: [u64; TUPLE_WORDS] = zerocopy::transmute!(key);
    eventually("the replies have a shortcut", || {
        (0..3).for_each(|_| rig.reply(case, Step::Reply));
        let mut shortcuts = rig.shortcuts.iter().flatten();
        let index = shortcuts.position(|words| words.starts_with(&key));
        Ok(index.context("another flow has the place")? as u32)
    })
}

#[test]
fn a_shortcut_with_any_word_from_another_write_is_not_used() -> Result<()> {
    let mut rig = rig();
    let case = Case::new(Family::V6, Transport::Udp);
    rig.establish(case);
    let index = shortcut_of_replies(&rig, case)?;
    for word in TUPLE_WORDS..TUPLE_WORDS + SHORTCUT_FLOW_WORDS {
        for bit in [8, 56] {
            (0..3).for_each(|_| rig.reply(case, Step::Reply));
            let mut torn = rig.shortcuts.get(&index, 0)?;
            torn[word] ^= 1 << bit;
            rig.shortcuts.set(index, torn, 0)?;
            rig.reply(case, Step::Reply);
        }
    }
    Ok(())
}

#[test]
fn a_reset_is_checked_against_what_was_acknowledged_by_shortcut() -> Result<()> {
    let rig = rig();
    let case = Case::new(Family::V4, Transport::Tcp);
    rig.establish(case);
    shortcut_of_replies(&rig, case)?;
    (0..3).for_each(|_| rig.reply(case, Step::Reply));
    rig.reply(case, Step::Receipt(UPLOADED));

    rig.request(case, Step::Reset(0));
    assert!(!rig.has_closed(case));
    rig.request(case, Step::Reset(UPLOADED));
    assert!(rig.has_closed(case));
    Ok(())
}
