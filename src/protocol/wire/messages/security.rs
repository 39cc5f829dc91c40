//! The messages for SASL, and for administering ACLs, quotas and SCRAM users.

use bytes::Bytes;

use crate::protocol::wire::declare::{api, structs};
use crate::protocol::wire::{ErrorCode, Secret};

// SaslHandshake has no flexible version.
api!(SaslHandshake = 17, SaslHandshakeRequest => SaslHandshakeResponse, versions 0..=1, flexible 2, unthrottled);
api!(SaslAuthenticate = 36, SaslAuthenticateRequest => SaslAuthenticateResponse, versions 0..=2, flexible 2, unthrottled);
structs! {
    SaslHandshakeRequest { mechanism: String }
    SaslHandshakeResponse { error_code: ErrorCode, mechanisms: Vec<String> }
    SaslAuthenticateRequest { auth_bytes: Secret }
    SaslAuthenticateResponse {
        error_code: ErrorCode,
        error_message: Option<String>,
        auth_bytes: Secret,
        session_lifetime_ms: i64 [1..],
    }
}

api!(DescribeAcls = 29, DescribeAclsRequest => DescribeAclsResponse, versions 1..=3, flexible 2);
api!(CreateAcls = 30, CreateAclsRequest => CreateAclsResponse, versions 1..=3, flexible 2);
api!(DeleteAcls = 31, DeleteAclsRequest => DeleteAclsResponse, versions 1..=3, flexible 2);
/// A filter in a DeleteAcls request, which has the same fields as a whole DescribeAcls request.
pub type AclFilter = DescribeAclsRequest;
structs! {
    DescribeAclsRequest {
        resource_type_filter: i8,
        resource_name_filter: Option<String>,
        pattern_type_filter: i8,
        principal_filter: Option<String>,
        host_filter: Option<String>,
        operation: i8,
        permission_type: i8,
    }
    DescribeAclsResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        resources: Vec<ResourceAcls>,
    }
    ResourceAcls { resource_type: i8, resource_name: String, pattern_type: i8, acls: Vec<DescribedAcl> }
    DescribedAcl { principal: String, host: String, operation: i8, permission_type: i8 }

    CreateAclsRequest { creations: Vec<NewAcl> }
    NewAcl {
        resource_type: i8,
        resource_name: String,
        resource_pattern_type: i8,
        principal: String,
        host: String,
        operation: i8,
        permission_type: i8,
    }
    CreateAclsResponse { throttle_time_ms: i32, results: Vec<CreatedAcl> }
    CreatedAcl { error_code: ErrorCode, error_message: Option<String> }

    DeleteAclsRequest { filters: Vec<AclFilter> }
    DeleteAclsResponse { throttle_time_ms: i32, filter_results: Vec<DeletedAcls> }
    DeletedAcls { error_code: ErrorCode, error_message: Option<String>, matching_acls: Vec<DeletedAcl> }
    DeletedAcl {
        error_code: ErrorCode,
        error_message: Option<String>,
        resource_type: i8,
        resource_name: String,
        pattern_type: i8,
        principal: String,
        host: String,
        operation: i8,
        permission_type: i8,
    }
}

/// The values of [`QuotaFilter::match_type`].
pub mod match_type {
    pub const EXACT: i8 = 0;
    pub const DEFAULT: i8 = 1;
    pub const ANY: i8 = 2;
}

api!(
    DescribeClientQuotas = 48, DescribeClientQuotasRequest => DescribeClientQuotasResponse,
    versions 0..=1, flexible 1
);
api!(
    AlterClientQuotas = 49, AlterClientQuotasRequest => AlterClientQuotasResponse,
    versions 0..=1, flexible 1
);
structs! {
    DescribeClientQuotasRequest { components: Vec<QuotaFilter>, strict: bool }
    /// A filter on one entity type. `_match` is the protocol guide's `match`, which is a keyword in Rust.
    QuotaFilter { entity_type: String, match_type: i8, _match: Option<String> }
    DescribeClientQuotasResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        entries: Option<Vec<DescribedQuotas>>,
    }
    DescribedQuotas { entity: Vec<EntityPart>, values: Vec<QuotaValue> }
    /// One part of a quota's entity, such as a user. A null name stands for the default entity of that type.
    EntityPart { entity_type: String, entity_name: Option<String> }
    QuotaValue { key: String, value: f64 }

    AlterClientQuotasRequest { entries: Vec<QuotasToAlter>, validate_only: bool }
    QuotasToAlter { entity: Vec<EntityPart>, ops: Vec<QuotaOperation> }
    QuotaOperation { key: String, value: f64, remove: bool }
    AlterClientQuotasResponse { throttle_time_ms: i32, entries: Vec<AlteredQuotas> }
    AlteredQuotas { error_code: ErrorCode, error_message: Option<String>, entity: Vec<EntityPart> }
}

api!(
    DescribeUserScramCredentials = 50,
    DescribeUserScramCredentialsRequest => DescribeUserScramCredentialsResponse, versions 0..=0, flexible 0
);
api!(
    AlterUserScramCredentials = 51,
    AlterUserScramCredentialsRequest => AlterUserScramCredentialsResponse, versions 0..=0, flexible 0
);
structs! {
    DescribeUserScramCredentialsRequest { users: Option<Vec<UserName>> }
    UserName { name: String }
    DescribeUserScramCredentialsResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        error_message: Option<String>,
        results: Vec<DescribedUser>,
    }
    DescribedUser {
        user: String,
        error_code: ErrorCode,
        error_message: Option<String>,
        credential_infos: Vec<CredentialInfo>,
    }
    CredentialInfo { mechanism: i8, iterations: i32 }

    AlterUserScramCredentialsRequest {
        deletions: Vec<CredentialDeletion>,
        upsertions: Vec<CredentialUpsertion>,
    }
    CredentialDeletion { name: String, mechanism: i8 }
    CredentialUpsertion { name: String, mechanism: i8, iterations: i32, salt: Bytes, salted_password: Secret }
    AlterUserScramCredentialsResponse { throttle_time_ms: i32, results: Vec<AlteredUser> }
    AlteredUser { user: String, error_code: ErrorCode, error_message: Option<String> }
}
