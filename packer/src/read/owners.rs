//! Which engine gave a type id which meaning, for the ids that have several or are not read.
//!
//! From `enum ggml_type` of llama.cpp and of ik_llama.cpp. The ids of bitnet.cpp and of Prism's
//! fork are those that their users report.

use tritpack_ternary::text;

/// An engine, and the id and name of each of its types.
type Owner = (&'static str, &'static [(u32, &'static str)]);

#[rustfmt::skip]
const OWNERS: [Owner; 6] = [
    ("llama.cpp", &[(9, "Q8_1"), (39, "MXFP4"), (41, "Q1_0"), (42, "Q2_0"), (43, "F8_E4M3")]),
    ("earlier versions of llama.cpp", &[
        (4, "Q4_2"), (5, "Q4_3"), (31, "Q4_0_4_4"), (32, "Q4_0_4_8"), (33, "Q4_0_8_8"),
        (36, "IQ4_NL_4_4"), (37, "IQ4_NL_4_8"), (38, "IQ4_NL_8_8"),
    ]),
    ("bitnet.cpp", &[(36, "I2_S"), (37, "I8_S"), (38, "TL1"), (39, "TL2"), (42, "TL2")]),
    ("Prism's fork of llama.cpp", &[(42, "Q2_0_G128"), (142, "PQ2_0"), (143, "PTQ1_0")]),
    ("earlier versions of ik_llama.cpp", &[(142, "IQ2_TN"), (143, "IQ1_TN")]),
    ("ik_llama.cpp", &[
        (97, "Q8_0_X4"), (98, "Q8_1_X4"), (99, "Q8_2_X4"), (136, "Q8_K64"),
        (147, "Q8_K16"), (148, "Q8_K32"), (149, "Q8_KR8"), (150, "Q8_K128"),
        (151, "Q8_KV"), (202, "Q4_0_R8"), (206, "Q5_0_R4"), (208, "Q8_0_R8"),
        (210, "Q2_K_R4"), (211, "Q3_K_R4"), (212, "Q4_K_R4"), (213, "Q5_K_R4"),
        (214, "Q6_K_R4"), (216, "IQ2_XXS_R4"), (217, "IQ2_XS_R4"), (218, "IQ3_XXS_R4"),
        (219, "IQ1_S_R4"), (220, "IQ4_NL_R4"), (221, "IQ3_S_R4"), (222, "IQ2_S_R4"),
        (223, "IQ4_XS_R8"), (229, "IQ1_M_R4"), (230, "BF16_R16"), (233, "Q6_0_R4"),
        (335, "IQ2_BN_R4"), (337, "IQ2_K_R4"), (338, "IQ3_K_R4"), (339, "IQ4_K_R4"),
        (340, "IQ5_K_R4"), (344, "IQ4_KS_R4"), (352, "IQ5_KS_R4"), (353, "MXFP4_R8"),
        (397, "Q8_K_R16"), (398, "Q8_KV_R8"), (399, "Q8_K_R8"),
    ]),
];

fn all() -> impl Iterator<Item = (u32, &'static str, &'static str)> {
    OWNERS
        .iter()
        .flat_map(|&(engine, types)| types.iter().map(move |&(id, name)| (id, name, engine)))
}

/// What `id` means to the engines that have it, in words. `None` if none has.
pub(super) fn meanings(id: u32) -> Option<String> {
    let meanings =
        all().filter(|row| row.0 == id).map(|(_, name, engine)| format!("{name} in {engine}"));
    Some(text::list(meanings, "or")).filter(|words| !words.is_empty())
}

/// The engine that the type of this name belongs to, unless tritpack writes that type.
pub fn owner_of_type(name: &str) -> Option<&'static str> {
    let is_written = name.parse::<crate::Format>().is_ok();
    all().find(|row| row.1 == name && !is_written).map(|(_, _, engine)| engine)
}
