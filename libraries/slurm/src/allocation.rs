//! Which GPUs a job holds on this node, from sources that its owner cannot write.

use gpuguard_core::{Gpu, IdxSet, Inventory, Result};

use crate::controller::Verdict;

#[derive(Debug, Clone, PartialEq)]
pub struct Allocation {
    pub gpus: Vec<Gpu>,
    /// Why `gpus` may be too few. They are never too many.
    pub shortfall: Option<String>,
}

impl Allocation {
    /// `prolog` is what the prolog saw, if it ran. The controller is asked only where that may not
    /// be the whole answer.
    pub fn decide(
        inventory: Option<&Inventory>,
        prolog: Option<IdxSet>,
        ask_controller: impl FnOnce(&Inventory) -> Result<Verdict>,
    ) -> Self {
        let Some(inventory) = inventory else {
            let shortfall = Some("slurmd did not report this node's GPUs".into());
            return Self { gpus: Vec::new(), shortfall };
        };
        if inventory.gpus.is_empty() || prolog.as_ref().is_some_and(IdxSet::is_empty) {
            return Self::of(inventory, &IdxSet::new(), None);
        }
        // The prolog gives a share's index as if it were a GPU's.
        let shares_line_up = inventory.shares.values().all(|behind| {
            behind.iter().zip(0..).all(|(gpu, at)| gpu.is_some_and(|idx| idx.0 == at))
        });
        // Of several types, it gives only the last.
        let one_type =
            inventory.gpus.windows(2).all(|pair| matches!(pair, [a, b] if a.kind == b.kind));
        let prolog = prolog.filter(|_| shares_line_up);
        if let Some(prolog) = prolog.as_ref().filter(|_| one_type) {
            return Self::of(inventory, prolog, None);
        }
        let certain = prolog.unwrap_or_default();
        match ask_controller(inventory) {
            Ok(Verdict { gpus, disputed }) => {
                let reason = "its name or comment looks like a line of Slurm's own report";
                Self::of(inventory, &(&gpus | &certain), disputed.then_some(reason))
            }
            Err(error) => {
                log::error!("{error}");
                let reason = "the Slurm controller did not say which it holds";
                Self::of(inventory, &certain, Some(reason))
            }
        }
    }

    /// A second try has no prolog to go by, so it may know less than the first. And gres.conf may
    /// have changed since, so that the job's IDX now stand for cards that it never had.
    pub fn improves_on(&self, earlier: &[Gpu]) -> bool {
        let is_kept = |old: &Gpu| {
            let now = self.gpus.iter().find(|gpu| gpu.idx == old.idx);
            now.is_some_and(|gpu| old.devices.iter().all(|file| gpu.devices.contains(file)))
        };
        earlier.iter().all(is_kept) && (self.shortfall.is_none() || self.gpus.len() > earlier.len())
    }

    fn of(inventory: &Inventory, held: &IdxSet, shortfall: Option<&str>) -> Self {
        let gpus = inventory.gpus_among(held);
        let unknown =
            (gpus.len() < held.len()).then_some("Slurm gave it a GPU that slurmd did not report");
        Self { gpus, shortfall: shortfall.or(unknown).map(str::to_owned) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuguard_core::fixtures::nvidia;
    use gpuguard_core::{Error, Idx};

    fn node(types: [&str; 3]) -> Inventory {
        let gpus = types
            .iter()
            .zip(0..)
            .map(|(kind, idx)| Gpu { kind: Some(kind.to_string()), ..nvidia(idx, 9 - idx) });
        Inventory { gpus: gpus.collect(), ..Default::default() }
    }

    fn decide(
        node: Option<&Inventory>,
        prolog: Option<&[u32]>,
        controller: Option<&[u32]>,
    ) -> (Vec<u32>, bool) {
        let set = |numbers: &[u32]| numbers.iter().copied().map(Idx).collect();
        let ask = |_: &Inventory| {
            Ok(Verdict { gpus: controller.map(set).ok_or(Error("down".into()))?, disputed: false })
        };
        let allocation = Allocation::decide(node, prolog.map(set), ask);
        (allocation.gpus.iter().map(|gpu| gpu.idx.0).collect(), allocation.shortfall.is_some())
    }

    #[test]
    fn the_prolog_is_enough_for_one_type_or_no_gpu() {
        assert_eq!(decide(Some(&node(["a"; 3])), Some(&[1, 2]), None), (vec![1, 2], false));
        assert_eq!(decide(Some(&node(["a", "a", "b"])), Some(&[]), None), (vec![], false));
    }

    #[test]
    fn the_controller_completes_it() {
        assert_eq!(
            decide(Some(&node(["a", "a", "b"])), Some(&[2]), Some(&[0, 2])),
            (vec![0, 2], false)
        );
        assert_eq!(decide(Some(&node(["a"; 3])), None, Some(&[1])), (vec![1], false));
    }

    #[test]
    fn a_failed_source_gives_fewer_and_a_reason() {
        assert_eq!(decide(Some(&node(["a", "a", "b"])), Some(&[2]), None), (vec![2], true));
        assert_eq!(decide(Some(&node(["a"; 3])), Some(&[2, 3]), None), (vec![2], true));
        assert_eq!(decide(None, Some(&[2]), Some(&[2])), (vec![], true));
    }

    #[test]
    fn a_second_try_must_keep_each_card_and_know_more() {
        let improves = |gpus: &[(u32, u32)], is_short: bool| {
            let gpus = gpus.iter().map(|&(idx, minor)| nvidia(idx, minor)).collect();
            Allocation { gpus, shortfall: is_short.then(String::new) }.improves_on(&[nvidia(5, 5)])
        };
        assert!(improves(&[(5, 5)], false) && improves(&[(1, 1), (5, 5)], true));
        assert!(!improves(&[(5, 5)], true));
        assert!(!improves(&[(1, 1), (2, 2)], true) && !improves(&[(1, 1), (2, 2)], false));
        assert!(!improves(&[(1, 2), (5, 6)], false));

        let had_no_file = Gpu::new(Idx(5), Vec::new());
        assert!(
            Allocation { gpus: vec![nvidia(5, 5)], shortfall: None }.improves_on(&[had_no_file])
        );
    }

    #[test]
    fn the_prolog_is_not_believed_where_shares_have_an_order_of_their_own() {
        let node =
            Inventory { shares: [("shard".into(), vec![Some(Idx(2))])].into(), ..node(["a"; 3]) };
        assert_eq!(decide(Some(&node), Some(&[0]), Some(&[2])), (vec![2], false));
        assert_eq!(decide(Some(&node), Some(&[0]), None), (vec![], true));
    }
}
