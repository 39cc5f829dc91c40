//! Safe wrappers for the few calls of OpenSSL that the `openssl` crate does not offer.

use std::ffi::{CStr, c_int};
use std::ptr;

use foreign_types::{ForeignType, ForeignTypeRef};
use openssl::error::ErrorStack;
use openssl::nid::Nid;
use openssl::pkcs12::Pkcs12;
use openssl::stack::Stack;
use openssl::x509::store::X509StoreBuilder;
use openssl::x509::{X509, X509Ref, X509StoreContextRef};
use openssl_sys as sys;

type VerifyCallback = unsafe extern "C" fn(c_int, *mut sys::X509_STORE_CTX) -> c_int;

unsafe extern "C" {
    fn X509_STORE_set_verify_cb(store: *mut sys::X509_STORE, callback: VerifyCallback);
    fn X509_keyid_get0(certificate: *mut sys::X509, len: *mut c_int) -> *mut u8;
}

/// Makes the store accept certificates that are signed with SHA-1. A lower security level would also let in MD5 and
/// short keys. The signatures themselves are still verified.
pub fn allow_sha1(store: &mut X509StoreBuilder) {
    /// OpenSSL calls this with the outcome of each check, and goes on with the other checks if it returns 1.
    unsafe extern "C" fn excuse_sha1(has_passed: c_int, context: *mut sys::X509_STORE_CTX) -> c_int {
        // SAFETY: OpenSSL passes the context of the verification that is in progress, which outlives this call.
        let context = unsafe { X509StoreContextRef::from_ptr(context) };
        let is_excused = context.error().as_raw() == sys::X509_V_ERR_CA_MD_TOO_WEAK
            && context.current_cert().is_some_and(is_signed_with_sha1);
        c_int::from(has_passed != 0 || is_excused)
    }
    // SAFETY: The store is valid and not shared, and the callback has the signature that OpenSSL declares.
    unsafe { X509_STORE_set_verify_cb(store.as_ptr(), excuse_sha1) }
}

fn is_signed_with_sha1(certificate: &X509Ref) -> bool {
    let algorithm = certificate.signature_algorithm().object().nid();
    algorithm
        .signature_algorithms()
        .is_some_and(|parts| parts.digest == Nid::SHA1)
}

/// Verifies a store's checksum and returns its certificates in their order, without decrypting any key.
pub fn certificates_of(store: &Pkcs12, password: &CStr) -> Result<Vec<X509>, ErrorStack> {
    let (no_key, no_own_certificate, mut all) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: The store and the password are valid, and OpenSSL skips each result whose pointer is null.
    let status = unsafe {
        sys::PKCS12_parse(
            store.as_ptr(),
            password.as_ptr(),
            no_key,
            no_own_certificate,
            &mut all,
        )
    };
    // SAFETY: Unless `all` is null, it is a new stack that the caller of `PKCS12_parse` owns.
    let all = (!all.is_null()).then(|| unsafe { Stack::<X509>::from_ptr(all) });
    match status {
        1 => Ok(all.into_iter().flatten().collect()),
        _ => Err(ErrorStack::get()),
    }
}

/// Returns whether a certificate from a PKCS #12 store is marked as that of one of the store's keys.
pub fn belongs_to_a_key(certificate: &X509) -> bool {
    // SAFETY: The certificate is valid, the length may be null, and the result is not dereferenced.
    !unsafe { X509_keyid_get0(certificate.as_ptr(), ptr::null_mut()) }.is_null()
}
