//! Settings: DescribeConfigs.

use crate::wire::ErrorCode;
use crate::wire::declare::{api, structs};

/// The values of [`ConfigResource::resource_type`].
pub mod resource_type {
    pub const TOPIC: i8 = 2;
    pub const BROKER: i8 = 4;
}

/// The values of [`DescribedConfig::config_source`].
pub mod config_source {
    pub const TOPIC: i8 = 1;
    pub const STATIC_BROKER: i8 = 4;
    pub const DEFAULT: i8 = 5;
}

api!(DescribeConfigs = 32, DescribeConfigsRequest => DescribeConfigsResponse, versions 1..=4, flexible 4);
structs! {
    DescribeConfigsRequest {
        resources: Vec<ConfigResource>,
        include_synonyms: bool,
        include_documentation: bool [3..],
    }
    ConfigResource { resource_type: i8, resource_name: String, configuration_keys: Option<Vec<String>> }
    DescribeConfigsResponse { throttle_time_ms: i32, results: Vec<DescribedResource> }
    DescribedResource {
        error_code: ErrorCode,
        error_message: Option<String>,
        resource_type: i8,
        resource_name: String,
        configs: Vec<DescribedConfig>,
    }
    DescribedConfig {
        name: String,
        value: Option<String>,
        read_only: bool,
        config_source: i8 = -1,
        is_sensitive: bool,
        synonyms: Vec<ConfigSynonym>,
        config_type: i8 [3..],
        documentation: Option<String> [3..],
    }
    ConfigSynonym { name: String, value: Option<String>, source: i8 }
}
