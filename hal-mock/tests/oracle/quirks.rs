use crate::*;
use pagequilt::hal::{Probe, Transfer};

#[test]
fn unmap_waits_for_unrelated_streams_from_rocm_7_14() {
    for (profile, left) in [(Profile::Hip713, 1), (Profile::Hip714, 0)] {
        let rig = Rig::new(profile, Lag::Manual);
        let (idle, busy) = (rig.back(0), rig.back(1));
        rig.gpu.fill(rig.a, busy, PAGE, 1).unwrap();
        rig.gpu.unmap(idle, PAGE).unwrap();
        assert_eq!(rig.gpu.queued(rig.a), left, "{profile}");
    }
}

#[test]
fn gfx1201_loses_the_first_write_to_a_mapping_when_asked() {
    for (profile, lost) in [(Profile::Hip72, 0), (Profile::Gfx1201, 1)] {
        let rig = Rig::new(profile, Lag::Idle);
        rig.gpu.lose_writes();
        let at = rig.back(0);
        for word in [1, 2] {
            rig.gpu.fill(rig.a, at, PAGE, word).unwrap();
            rig.gpu.check(rig.a, at, PAGE, word).unwrap();
            assert_eq!(rig.gpu.mismatches(), Ok(lost), "{profile}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn only_flags_that_work_and_cost_nothing_are_offered() {
    for (profile, offered, leaked) in [
        (Profile::Cuda, PageFlags::all(), 0),
        (Profile::Hip72, PageFlags::EXPORTABLE, 0),
        (Profile::Hip713, PageFlags::all(), 0),
        (Profile::Hip714, PageFlags::RDMA, 1),
    ] {
        let rig = Rig::new(profile, Lag::Idle);
        assert_eq!(rig.gpu.offered_page_flags(), offered, "{profile}");
        let at = rig.back(0);
        assert_eq!(rig.gpu.page_flags_at(past(at, PAGE - 1)), Some(PageFlags::EXPORTABLE));
        assert_eq!(rig.gpu.page_flags_at(past(at, PAGE)), None);
        assert_eq!(rig.gpu.leaked_descriptors(), leaked, "{profile}");
    }
}

#[test]
fn an_unusable_flag_fails_only_when_access_is_granted() {
    let gpu = MockDevice::builder(Profile::Cuda).unusable_page_flags(PageFlags::RDMA).build();
    assert!(!gpu.offered_page_flags().contains(PageFlags::RDMA));
    let rig = Rig::on(gpu);
    rig.gpu.map(rig.base, PAGE, rig.gpu.create_page(PAGE, PageFlags::RDMA).unwrap()).unwrap();
    assert_eq!(error_of(rig.gpu.grant_access(rig.base, PAGE, rig.own())), Some(ErrorKind::Other));
}
