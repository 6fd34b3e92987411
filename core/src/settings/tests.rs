//! How each variable is parsed.

use super::*;

fn read(pairs: &[(&str, &str)]) -> Settings {
    Settings::from_pairs(pairs.iter().copied()).unwrap()
}

#[test]
fn unset_and_empty_variables_give_the_defaults() {
    let settings = read(&[("NCCL_ALGO", ""), ("OXCCL_TIMEOUT", ""), ("PATH", "/bin")]);
    assert_eq!(
        format!("{settings:?}"),
        format!("{:?}", Settings::default())
    );
}

#[test]
fn plain_values_are_read() {
    let settings = read(&[
        ("NCCL_BUFFSIZE", "0x1000"),
        ("OXCCL_LITERAL", "1"),
        ("OXCCL_TIMEOUT", "0.25"),
        ("OXCCL_CACHE_DIR", "cubins"),
        ("OXCCL_NVRTC", "lib/libnvrtc.so.13"),
    ]);
    assert_eq!(settings.buffer_bytes, Some(4096));
    assert!(settings.literal);
    assert_eq!(settings.timeout, Duration::from_millis(250));
    assert_eq!(settings.cache_dir, Some("cubins".into()));
    assert_eq!(settings.nvrtc, Some("lib/libnvrtc.so.13".into()));
}

#[test]
fn a_deadline_holds_if_set_and_can_be_lifted() {
    let timeout = |value, default| {
        let set = Variables::new([("OXCCL_TIMEOUT", value)]);
        Settings::read(set, default).unwrap().timeout
    };
    assert_eq!(timeout("", Duration::MAX), Duration::MAX);
    assert_eq!(timeout("5", Duration::MAX), Duration::from_secs(5));
    assert_eq!(timeout("inf", DEFAULT_TIMEOUT), Duration::MAX);
}

#[test]
fn only_our_variables_are_reported() {
    let settings = read(&[
        ("NCCL_PROTO", "LL"),
        ("API_TOKEN", "secret"),
        ("OXCCL_JOB_TOKEN", "secret"),
    ]);
    assert_eq!(settings.variables(), [("NCCL_PROTO".into(), "LL".into())]);
}

#[test]
fn sources_come_in_order_of_precedence() {
    let mut pairs = vec![
        ("MSCCL_ALGO_DIR", "dir"),
        ("MSCCL_XML_FILES", ":a.xml::b.xml:"),
        ("MSCCL_CONFIG", "config.xml"),
    ];
    assert_eq!(
        format!("{:?}", read(&pairs).schedules),
        r#"[Config("config.xml"), File("a.xml"), File("b.xml"), Directory("dir")]"#
    );
    pairs.push(("NCCL_MSCCL_ENABLE", "0"));
    assert!(read(&pairs).schedules.is_empty());
}

#[test]
fn the_tightest_block_limits_hold() {
    let limits = |pairs: &[_]| (read(pairs).min_blocks, read(pairs).max_blocks);
    let all_names = [
        ("NCCL_MIN_CTAS", "2"),
        ("NCCL_MIN_NRINGS", "4"),
        ("NCCL_MAX_CTAS", "32"),
        ("NCCL_MAX_NCHANNELS", "16"),
    ];
    assert_eq!(limits(&all_names), (Some(4), Some(16)));
    let crossed = [("NCCL_MIN_NCHANNELS", "32"), ("NCCL_MAX_NRINGS", "8")];
    assert_eq!(limits(&crossed), (Some(8), Some(8)));
    assert_eq!(limits(&[("NCCL_MIN_NCHANNELS", "0")]), (None, None));
}

#[test]
fn each_rdma_variable_sets_its_field() {
    let settings = read(&[
        ("NCCL_IB_DISABLE", "1"),
        ("NCCL_IB_HCA", "=mlx5_0:1,mlx5_1::0:1,"),
        ("NCCL_IB_GID_INDEX", "3"),
        ("NCCL_IB_ROUTABLE_FLID_GID_INDEX", "2"),
        ("NCCL_IB_PKEY", "4"),
        ("NCCL_IB_PKEY_VALUE", "0x8012"),
        ("NCCL_DMABUF_ENABLE", "0"),
        ("NCCL_IB_TC", "0x6a"),
        ("NCCL_IB_SL", "5"),
        ("NCCL_IB_TIMEOUT", "22"),
        ("NCCL_IB_RETRY_CNT", "6"),
        ("NCCL_IB_QPS_PER_CONNECTION", "4"),
        ("NCCL_NET_GDR_LEVEL", "PHB"),
    ]);
    assert_eq!(settings.warnings(), [""; 0]);
    let verbs = settings.verbs;
    assert_eq!((verbs.enabled, verbs.gid_index), (false, Some(3)));
    assert_eq!(verbs.ports.unwrap().to_string(), "=mlx5_0:1,mlx5_1::0:1");
    assert_eq!((verbs.flid_gid_index, verbs.dma_buf), (2, false));
    let partition = [verbs.partition_index, verbs.partition_key];
    assert_eq!(partition, [Some(4), Some(0x8012)]);
    assert_eq!([verbs.traffic_class, verbs.service_level], [106, 5]);
    assert_eq!(
        [verbs.timeout, verbs.retries, verbs.queue_pairs],
        [22, 6, 4]
    );
    assert_eq!(verbs.gpu_direct.to_string(), "PHB");
}

#[test]
fn what_nccl_refuses_and_our_own_variables_are_errors_that_name_the_cause() {
    for (name, value, cause) in [
        ("OXCCL_LITERAL", "yes", "0 or 1"),
        ("OXCCL_TIMEOUT", "0", "seconds"),
        ("OXCCL_TIMEOUT", "nan", "seconds"),
        ("NCCL_ALGO", "Rng", "`Rng` is not one of"),
        ("NCCL_PROTO", "LL64", "`LL64` is not one of"),
    ] {
        let message = Settings::from_pairs([(name, value)])
            .unwrap_err()
            .to_string();
        assert!(message.starts_with(&format!("{name}={value}")), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}

/// What the settings do, without the record of how they were given.
fn effect(mut settings: Settings) -> String {
    settings.variables.clear();
    settings.log.warnings.clear();
    format!("{settings:?}")
}

#[test]
fn any_other_value_gets_one_warning_that_names_what_is_used() {
    for (name, value, used) in [
        ("NCCL_DEBUG", "DEBUG", ""),
        ("NCCL_DEBUG_SUBSYS", "WARN", ""),
        ("NCCL_DEBUG_SUBSYS", "COLL,X", ""),
        ("NCCL_BUFFSIZE", "8M", ""),
        ("NCCL_BUFFSIZE", "0", ""),
        ("NCCL_BUFFSIZE", "4294967296", ""),
        ("NCCL_MIN_CTAS", "0", ""),
        ("NCCL_MAX_CTAS", "-1", ""),
        ("NCCL_MAX_CTAS", "4294967296", "4294967295"),
        ("NCCL_MIN_NCHANNELS", "-1", ""),
        ("NCCL_MIN_NRINGS", "4;", "4"),
        ("NCCL_MAX_NCHANNELS", "0", "1"),
        ("NCCL_MAX_NRINGS", "auto", ""),
        ("NCCL_MSCCL_ENABLE", "2", "1"),
        ("NCCL_P2P_DISABLE", "true", ""),
        ("NCCL_P2P_DISABLE", "1,", "1"),
        ("NCCL_SHM_DISABLE", "2", "0"),
        ("NCCL_P2P_LEVEL", "NEAR", ""),
        ("NCCL_P2P_LEVEL", "-1", ""),
        ("NCCL_P2P_LEVEL", "nvl", "NVL"),
        ("NCCL_NET_GDR_LEVEL", "3.0", "PHB"),
        ("NCCL_SOCKET_NTHREADS", "32", "16"),
        ("NCCL_SOCKET_NTHREADS", "-1", ""),
        ("NCCL_SOCKET_IFNAME", "^docker0,^lo", "^docker0"),
        ("NCCL_SOCKET_IFNAME", "=eth0:1, ib", "=eth0,ib"),
        ("NCCL_SOCKET_IFNAME", "e", ""),
        ("NCCL_SOCKET_IFNAME", "=,", ""),
        ("NCCL_COMM_ID", "head", "head:65535"),
        ("NCCL_COMM_ID", "head:29500/", "head:29500"),
        ("NCCL_IB_DISABLE", "2", "1"),
        ("NCCL_IB_DISABLE", "yes", ""),
        ("NCCL_IB_HCA", "^=mlx5_8,^=mlx5_14", "^=mlx5_8"),
        ("NCCL_IB_HCA", "a:x,b:-1,c:2;,d:256", "b,c:2"),
        ("NCCL_IB_HCA", "^^mlx5", ""),
        ("NCCL_IB_HCA", ",", ""),
        ("NCCL_IB_GID_INDEX", "-2", ""),
        ("NCCL_IB_GID_INDEX", "auto", ""),
        ("NCCL_IB_TC", "256", ""),
        ("NCCL_IB_SL", "16", ""),
        ("NCCL_IB_TIMEOUT", "60", "0"),
        ("NCCL_IB_RETRY_CNT", "13", "7"),
        ("NCCL_IB_QPS_PER_CONNECTION", "0", "1"),
        ("NCCL_IB_QPS_PER_CONNECTION", "500", "128"),
    ] {
        let (odd, clean) = (read(&[(name, value)]), read(&[(name, used)]));
        let [warning] = odd.warnings() else {
            panic!("{name}={value}: {:?}", odd.warnings());
        };
        let (_, words) = warning.rsplit_once("; using ").unwrap();
        assert!(warning.starts_with(&format!("{name}={value}: ")));
        match used {
            "" => assert!(words.starts_with("the default, "), "{warning}"),
            _ => assert_eq!(words, used),
        }
        assert_eq!(clean.warnings(), [""; 0]);
        assert_eq!(effect(odd), effect(clean), "{name}={value}");
    }
}

#[test]
fn a_list_that_matches_no_rdma_port_turns_verbs_off() {
    for list in ["^", "=^mlx5", "mlx5_0:x"] {
        let settings = read(&[("NCCL_IB_HCA", list)]);
        assert!(!settings.verbs.enabled);
        assert!(settings.warnings()[0].ends_with("using no RDMA port"));
    }
}

#[test]
fn nccls_own_defaults_count_as_unset() {
    let settings = read(&[
        ("NCCL_IB_GID_INDEX", "-1"),
        ("NCCL_IB_TC", "-1"),
        ("NCCL_BUFFSIZE", "-2"),
        ("NCCL_MAX_NCHANNELS", "-2"),
        ("NCCL_SOCKET_NTHREADS", "-2"),
    ]);
    assert_eq!(settings.warnings(), [""; 0]);
    assert_eq!(effect(settings), effect(Settings::default()));
}

#[test]
fn a_fallback_holds_unless_a_usable_value_is_set() {
    for (value, blocks, warning) in [("3", 3, ""), ("", 5, ""), ("0", 5, "using 5")] {
        let mut set = Variables::new([("NCCL_MAX_CTAS", value)]);
        set.add_fallback("NCCL_MAX_CTAS", "5");
        let settings = Settings::read(set, DEFAULT_TIMEOUT).unwrap();
        assert_eq!(settings.max_blocks, Some(blocks));
        assert!(settings.warnings().concat().ends_with(warning));
    }
}
