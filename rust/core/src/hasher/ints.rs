//! Writing integers of varying width, as both pickle and CBOR do.

/// An integer's bytes, and how many of them count.
pub type Encoded = ([u8; 5], usize);

/// Appends the encodings of some integers. Token ids vary in width at random, so this writes five
/// bytes for each and steps by its real width, which leaves no branch to mispredict.
pub fn write_varying(out: &mut Vec<u8>, ints: &[i32], encode: impl Fn(i32) -> Encoded) {
    let mut end = out.len();
    out.resize(end + 5 * ints.len(), 0);
    let room = out.as_mut_slice();
    for &int in ints {
        let (bytes, width) = encode(int);
        room[end..end + 5].copy_from_slice(&bytes);
        end += width;
    }
    out.truncate(end);
}
