//! The generated program, run in an interpreter against a plain model.

use std::cell::Cell;

use gpuguard_core::fixtures::{device, nvidia};
use gpuguard_core::{DeviceNumber, Gpu, Inventory, Uid};
use proptest::prelude::*;

use super::*;

const CAPS_MAJOR: u32 = 240;
const BLOCK: u32 = 1;
const CHARACTER: u32 = 2;

thread_local!(static UID_AND_GID: Cell<u64> = const { Cell::new(0) });

fn run(
    code: &[u8],
    kind: u32,
    access: u32,
    (major, minor): (u32, u32),
    uid: u32,
    gid: u32,
) -> bool {
    UID_AND_GID.set(u64::from(gid) << 32 | u64::from(uid));
    let mut vm = rbpf::EbpfVmRaw::new(Some(code)).unwrap();
    vm.register_helper(GET_CURRENT_UID_GID, |_, _, _, _, _| UID_AND_GID.get()).unwrap();
    let mut context = [access << 16 | kind, major, minor].map(u32::to_ne_bytes).concat();
    vm.execute_program(&mut context).unwrap() == 1
}

fn number() -> impl Strategy<Value = (u32, u32)> {
    let major = prop::sample::select(vec![1, 195, 226, CAPS_MAJOR, 261]);
    (major, prop_oneof![0..10u32, 126..131u32, 245..256u32, 510..514u32, 8190..8194u32])
}

fn id() -> impl Strategy<Value = u32> {
    prop::sample::select(vec![0, 1000, 1001, 1 << 31, u32::MAX - 1])
}

proptest! {
    #[test]
    fn the_program_agrees_with_the_model(
        listed in prop::collection::vec((prop::collection::vec(number(), 1..4), any::<bool>()), 0..10),
        probes in prop::collection::vec(number(), 20),
        uids in prop::collection::vec(id(), 0..3),
        gids in prop::collection::vec(id(), 0..3),
        (uid, gid) in (id(), id()),
    ) {
        let gpu = |numbers: &Vec<(u32, u32)>| Gpu {
            devices: numbers.iter().map(|&(major, minor)| device("/dev/x", major, minor)).collect(),
            ..nvidia(0, 0)
        };
        let inventory = Inventory { gpus: listed.iter().map(|(files, _)| gpu(files)).collect(), ..Default::default() };
        let own: Vec<Gpu> = listed.iter().filter(|(_, own)| *own).map(|(files, _)| gpu(files)).collect();
        let filter = Filter::covering(&inventory, Some(CAPS_MAJOR)).except(&own);
        let exempt = Exemptions { uids: uids.iter().copied().map(Uid).collect(), gids: gids.clone() };
        let code = generate(&filter, &exempt).unwrap();

        for probe in probes.into_iter().chain(listed.iter().flat_map(|(files, _)| files.clone())) {
            let is_gpu = matches!(probe, (195, 0..=247) | (226, 0..=511) | (CAPS_MAJOR, 0..=8191))
                || listed.iter().any(|(files, _)| files.contains(&probe));
            let is_own = listed.iter().any(|(files, own)| *own && files.contains(&probe));
            let may_open = !is_gpu || is_own || uids.contains(&uid) || gids.contains(&gid);
            for access in 0..8 {
                let expected = may_open || access == 1;
                prop_assert_eq!(run(&code, CHARACTER, access, probe, uid, gid), expected, "{:?} {}", probe, access);
                prop_assert!(run(&code, BLOCK, access, probe, uid, gid));
            }
            prop_assert_eq!(filter.denies(DeviceNumber { major: probe.0, minor: probe.1 }), is_gpu && !is_own);
        }
    }
}
