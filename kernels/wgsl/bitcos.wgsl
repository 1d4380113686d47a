// A presence bit for each weight and a sign for each that is present, unpacked as in the BITCOS
// paper (arXiv 2609.16338). A table in workgroup memory maps four presence bits and the next four
// signs to four weights. The address of the signs moves once for 32 weights, so the eight
// look-ups of a step do not wait for each other.
//
// A record's header is three words: the byte of `extras` at which its signs start, and for each
// lane a byte that says how much further its own do.

const UNITS = 1u;

struct Weights {
    presence: array<vec4u, 2>,
    // The first word of the header, and the one that has the lane's byte.
    header: vec2u,
}

struct Reader {
    presence: array<vec4u, 2>,
    // The bit of `extras` that is the next sign.
    address: u32,
}

// Indexed by 16 times the presence bits, plus the signs.
var<workgroup> table: array<u32, 256>;

fn prepare(thread: u32) {
    for (var index = thread; index < 256; index += THREADS) {
        var signs = index;
        var entry = 0u;
        for (var weight = 0u; weight < 4; weight++) {
            let is_present = (index >> (4 + weight)) & 1;
            entry |= (is_present * (0x40 | ((signs & 1) << 7))) << (8 * weight);
            signs >>= is_present;
        }
        table[index] = entry;
    }
    workgroupBarrier();
}

fn fetch_weights(place: Place) -> Weights {
    let header = product.headers + 3 * place.record;
    return Weights(
        array(load_unit(place, 0, 0), load_unit(place, 1, 0)),
        vec2u(extras[header], extras[header + 1 + place.lane / 4]),
    );
}

fn open(weights: Weights, lane: u32) -> Reader {
    let further = extractBits(weights.header.y, lane % 4 * 8, 8);
    return Reader(weights.presence, 8 * (weights.header.x + further));
}

// The 16 weights whose presence bits start at bit `first`.
fn look_up(presence: u32, signs: u32, first: u32) -> vec4u {
    let shifts = first + vec4u(0, 4, 8, 12);
    let signs_before = countOneBits(vec4u(presence) & ((vec4u(1) << shifts) - 1));
    let present = (vec4u(presence) >> shifts) & vec4u(15);
    let at = 16 * present + ((vec4u(signs) >> signs_before) & vec4u(15));
    return vec4u(table[at.x], table[at.y], table[at.z], table[at.w]);
}

fn take(reader: ptr<function, Reader>, row: u32, step: u32) -> Step {
    let presence = (*reader).presence[row][step];
    let word = (*reader).address / 32;
    let shift = (*reader).address % 32;
    // The second word is shifted in two goes, because a shift by 32 is one by nothing.
    let signs = (extras[word] >> shift) | ((extras[word + 1] << 1) << (31 - shift));
    (*reader).address += countOneBits(presence);
    return Step(look_up(presence, signs, 0), look_up(presence, signs, 16));
}
