//! `ncclConfig_t`: what a program asks of one communicator.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null;

use oxccl::Settings;

use crate::abi::error::{ApiError, Outcome};
use crate::abi::versioned::{self, Header, UNSET};

/// How many service levels InfiniBand has.
const SERVICE_LEVELS: c_int = 16;

/// `ncclConfig_t`'s fields up to the last that has an effect. The rest tune what oxccl lacks.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Config {
    header: Header,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    network: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    name: *const c_char,
}

impl Config {
    const DEFAULT: Self = Self {
        header: Header::of::<Self>(),
        blocking: UNSET,
        cluster_size: UNSET,
        min_blocks: UNSET,
        max_blocks: UNSET,
        network: null(),
        split_share: UNSET,
        traffic_class: UNSET,
        name: null(),
    };

    /// # Safety
    ///
    /// `given` must be as long as it says.
    unsafe fn read(given: *const Self) -> Outcome<Self> {
        // SAFETY: the caller's promise, and any bytes make a config.
        let mut config =
            unsafe { versioned::read(given, Self::DEFAULT, "NCCL_CONFIG_INITIALIZER") }?;
        // Releases that ended with `splitShare` had padding behind it.
        if config.header.version < 22500 {
            config.traffic_class = UNSET;
        }
        Ok(config)
    }

    /// The numeric fields, as fallbacks for the environment variables that mean the same.
    fn numbers(&self) -> Outcome<Vec<(&'static str, String)>> {
        let checked = |name: &str, value: c_int, range: std::ops::RangeInclusive<c_int>| {
            if value != UNSET && !range.contains(&value) {
                let text = format!("the config's {name} cannot be {value}");
                return Err(ApiError::argument(text));
            }
            Ok(Some(value).filter(|&value| value != UNSET))
        };
        checked("blocking", self.blocking, 0..=1)?;
        let most = checked("maxCTAs", self.max_blocks, 1..=c_int::MAX)?;
        let least = checked("minCTAs", self.min_blocks, 1..=most.unwrap_or(c_int::MAX))?;
        // NCCL takes any class, and -1 for none.
        let class = Some(self.traffic_class).filter(|&class| class >= 0);
        let variables = [
            ("NCCL_MAX_CTAS", most),
            ("NCCL_MIN_CTAS", least),
            ("NCCL_IB_TC", class),
            ("NCCL_IB_SL", class.filter(|&class| class < SERVICE_LEVELS)),
        ];
        let set = |(name, value): (_, Option<c_int>)| Some((name, value?.to_string()));
        Ok(variables.into_iter().filter_map(set).collect())
    }
}

/// The settings of a call that takes no config.
pub(crate) fn from_env() -> Outcome<Settings> {
    Ok(Settings::for_c_interface(&[])?)
}

/// The settings for `config` and whether it is non-blocking, or `None` if it is null. The
/// environment overrides its fields.
///
/// # Safety
///
/// `config` must be null or as long as it says, and its strings null or terminated.
pub(crate) unsafe fn read(config: *const Config) -> Outcome<Option<(Settings, bool)>> {
    if config.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promises.
    let (config, text) = unsafe {
        let text = |text: *const c_char| {
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        (Config::read(config)?, text)
    };
    let mut fallbacks = config.numbers()?;
    fallbacks.extend(text(config.network).map(|name| ("NCCL_NET", name)));
    let mut settings = Settings::for_c_interface(&fallbacks)?;
    settings.name = text(config.name).filter(|name| !name.is_empty());
    let is_blocking = settings.blocking.unwrap_or(config.blocking != 0);
    Ok(Some((settings, !is_blocking)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: Config = Config {
        min_blocks: 2,
        max_blocks: 5,
        network: c"Socket".as_ptr(),
        traffic_class: 106,
        name: c"dp".as_ptr(),
        ..Config::DEFAULT
    };

    fn settings(config: Config) -> Settings {
        // SAFETY: the config is whole.
        unsafe { read(&config) }.ok().flatten().unwrap().0
    }

    #[test]
    fn fields_become_settings() {
        let settings = settings(FULL);
        let blocks = (settings.min_blocks, settings.max_blocks);
        assert_eq!(blocks, (Some(2), Some(5)));
        assert_eq!(settings.network.as_deref(), Some("Socket"));
        assert_eq!(settings.name.as_deref(), Some("dp"));
        assert_eq!(
            FULL.numbers().ok().unwrap()[2..],
            [("NCCL_IB_TC", "106".into())]
        );
    }

    #[test]
    fn a_traffic_class_out_of_range_gets_a_warning() {
        let traffic_class = 256;
        let settings = settings(Config {
            traffic_class,
            ..FULL
        });
        assert_eq!(settings.verbs.traffic_class, 0);
        assert!(settings.warnings().concat().contains("NCCL_IB_TC=256"));
    }

    #[test]
    fn only_the_user_sets_a_deadline() {
        for settings in [settings(FULL), from_env().ok().unwrap()] {
            let is_set = (settings.variables().iter()).any(|(name, _)| name == "OXCCL_TIMEOUT");
            assert_eq!(settings.timeout != std::time::Duration::MAX, is_set);
        }
    }

    #[test]
    fn a_traffic_class_that_is_none_or_padding_is_left_out() {
        for (class, version) in [(-1, 23203), (-7, 23203), (106, 22403)] {
            let mut given = FULL;
            (given.traffic_class, given.header.version) = (class, version);
            // SAFETY: the config is whole.
            let numbers = unsafe { Config::read(&given) }.and_then(|it| it.numbers());
            assert_eq!(numbers.ok().unwrap().len(), 2);
        }
    }

    #[test]
    fn a_newer_config_is_read_as_far_as_it_is_known() {
        let mut configs = [FULL; 2];
        (configs[0].header.size, configs[0].header.version) = (size_of_val(&configs), 30000);
        // SAFETY: the array is that long.
        let (settings, _) = unsafe { read(configs.as_ptr()) }.ok().flatten().unwrap();
        assert_eq!(settings.name.as_deref(), Some("dp"));
    }

    #[test]
    fn an_older_config_is_read_only_as_far_as_it_goes() {
        let mut config = FULL;
        config.header.size = std::mem::offset_of!(Config, network);
        let settings = settings(config);
        assert_eq!(settings.max_blocks, Some(5));
        assert_eq!((settings.network, settings.name), (None, None));
    }
}
