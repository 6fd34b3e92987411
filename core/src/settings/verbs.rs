//! The variables of `verbs` links.

use oxccl_transports::VerbsSettings;

use super::SettingsError;
use super::variables::{self, Variables};

pub(super) fn read(set: &mut Variables) -> Result<VerbsSettings, SettingsError> {
    let mut verbs = VerbsSettings::default();
    verbs.enabled = set.parse("NCCL_IB_DISABLE", variables::switch)? != Some(true);
    verbs.ports = set.parse("NCCL_IB_HCA", str::parse)?;
    verbs.gid_index = number(set, "NCCL_IB_GID_INDEX", 0, 255)?;
    for (variable, field, least, most) in [
        ("NCCL_IB_TC", &mut verbs.traffic_class, 0, 255),
        ("NCCL_IB_SL", &mut verbs.service_level, 0, 15),
        ("NCCL_IB_TIMEOUT", &mut verbs.timeout, 0, 31),
        ("NCCL_IB_RETRY_CNT", &mut verbs.retries, 0, 7),
        ("NCCL_IB_QPS_PER_CONNECTION", &mut verbs.queue_pairs, 1, 128),
    ] {
        *field = number(set, variable, least, most)?.unwrap_or(*field);
    }
    let level = set.parse("NCCL_NET_GDR_LEVEL", str::parse)?;
    verbs.gpu_direct = level.unwrap_or(verbs.gpu_direct);
    Ok(verbs)
}

/// -1 counts as unset.
fn number(
    set: &mut Variables,
    variable: &'static str,
    least: u8,
    most: u8,
) -> Result<Option<u8>, SettingsError> {
    let syntax = |text: &str| match variables::integer(text) {
        Ok(number) if (least..=most).contains(&number) => Ok(Some(number)),
        _ if text == "-1" => Ok(None),
        _ => Err(format!("expected a whole number from {least} to {most}")),
    };
    Ok(set.parse(variable, syntax)?.flatten())
}

#[cfg(test)]
mod tests {
    use crate::Settings;

    #[test]
    fn each_variable_sets_its_field() {
        let settings = Settings::from_pairs([
            ("NCCL_IB_DISABLE", "1"),
            ("NCCL_IB_HCA", "=mlx5_0:1"),
            ("NCCL_IB_GID_INDEX", "3"),
            ("NCCL_IB_TC", "0x6a"),
            ("NCCL_IB_SL", "5"),
            ("NCCL_IB_TIMEOUT", "22"),
            ("NCCL_IB_RETRY_CNT", "6"),
            ("NCCL_IB_QPS_PER_CONNECTION", "4"),
            ("NCCL_NET_GDR_LEVEL", "PHB"),
        ]);
        let verbs = settings.unwrap().verbs;
        assert_eq!((verbs.enabled, verbs.gid_index), (false, Some(3)));
        assert_eq!(verbs.ports, "=mlx5_0:1".parse().ok());
        assert_eq!([verbs.traffic_class, verbs.service_level], [106, 5]);
        assert_eq!(
            [verbs.timeout, verbs.retries, verbs.queue_pairs],
            [22, 6, 4]
        );
        assert_eq!(verbs.gpu_direct.to_string(), "PHB");
        let unset = Settings::from_pairs([("NCCL_IB_GID_INDEX", "-1"), ("NCCL_IB_TC", "-1")]);
        assert_eq!(unset.unwrap().verbs, Settings::default().verbs);
    }
}
