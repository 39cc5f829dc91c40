//! The messages for settings: DescribeConfigs, AlterConfigs, IncrementalAlterConfigs and ListConfigResources.

use super::NewTopicConfig;
use crate::protocol::wire::ErrorCode;
use crate::protocol::wire::declare::{api, structs};

/// The values of [`ConfigResource::resource_type`].
pub mod resource_type {
    pub const TOPIC: i8 = 2;
    pub const BROKER: i8 = 4;
    pub const BROKER_LOGGER: i8 = 8;
    pub const CLIENT_METRICS: i8 = 16;
    pub const GROUP: i8 = 32;
}

/// The values of [`DescribedConfig::config_source`].
pub mod config_source {
    pub const TOPIC: i8 = 1;
    pub const DYNAMIC_BROKER: i8 = 2;
    pub const DYNAMIC_DEFAULT_BROKER: i8 = 3;
    pub const STATIC_BROKER: i8 = 4;
    pub const DEFAULT: i8 = 5;
    pub const DYNAMIC_BROKER_LOGGER: i8 = 6;
    pub const GROUP: i8 = 8;

    /// Returns the word for a source that the command line and the dashboard use.
    pub fn name(source: i8) -> &'static str {
        match source {
            TOPIC => "topic",
            GROUP => "group",
            DYNAMIC_BROKER | DYNAMIC_BROKER_LOGGER => "node",
            DYNAMIC_DEFAULT_BROKER => "cluster",
            STATIC_BROKER => "start-up",
            DEFAULT => "default",
            _ => "unknown",
        }
    }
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

/// The values of [`ConfigChange::config_operation`].
pub mod config_operation {
    pub const SET: i8 = 0;
    pub const DELETE: i8 = 1;
    pub const APPEND: i8 = 2;
    pub const SUBTRACT: i8 = 3;
}

api!(AlterConfigs = 33, AlterConfigsRequest => AlterConfigsResponse, versions 0..=2, flexible 2);
api!(
    IncrementalAlterConfigs = 44, IncrementalAlterConfigsRequest => AlterConfigsResponse,
    versions 0..=1, flexible 1
);
structs! {
    AlterConfigsRequest { resources: Vec<ResourceToReplace>, validate_only: bool }
    ResourceToReplace { resource_type: i8, resource_name: String, configs: Vec<NewTopicConfig> }
    IncrementalAlterConfigsRequest { resources: Vec<ResourceToChange>, validate_only: bool }
    ResourceToChange { resource_type: i8, resource_name: String, configs: Vec<ConfigChange> }
    ConfigChange { name: String, config_operation: i8, value: Option<String> }
    AlterConfigsResponse { throttle_time_ms: i32, responses: Vec<AlteredResource> }
    AlteredResource { error_code: ErrorCode, error_message: Option<String>, resource_type: i8, resource_name: String }
}

api!(
    ListConfigResources = 74, ListConfigResourcesRequest => ListConfigResourcesResponse,
    versions 0..=1, flexible 0
);
structs! {
    /// Version 0 asks for the resources of the type `CLIENT_METRICS`. In later versions, no type means all types.
    ListConfigResourcesRequest { resource_types: Vec<i8> [1..] }
    ListConfigResourcesResponse { throttle_time_ms: i32, error_code: ErrorCode, config_resources: Vec<ListedResource> }
    ListedResource { resource_name: String, resource_type: i8 [1..] = resource_type::CLIENT_METRICS }
}
