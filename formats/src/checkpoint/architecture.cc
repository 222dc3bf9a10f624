#include "checkpoint/architecture.h"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/weight_views.h"

namespace fpemu::checkpoint {
namespace {

// Whether `word` is one of the words, which blanks separate.
bool Among(std::string_view words, std::string_view word) {
  if (word.empty()) return false;
  for (size_t at = words.find(word); at != std::string_view::npos; at = words.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || words[at - 1] == ' ') && (end == words.size() || words[end] == ' '))
      return true;
  }
  return false;
}

// The last part of a layer's name.
constexpr std::pair<Role, std::string_view> kLayerNames[] = {
    {Role::kLinear,
     // Attention
     "q_proj k_proj v_proj o_proj out_proj qkv_proj query key value query_key_value qkv Wqkv Wo "
     "query_proj key_proj value_proj q_lin k_lin v_lin out_lin q k v o wq wk wv wo wqkv W_pack "
     "linear_q linear_k linear_v linear_out c_attn q_attn c_proj q_a_proj q_b_proj "
     "kv_a_proj_with_mqa kv_b_proj wq_a wq_b wkv wkv_a wkv_b in_proj in_proj_qkv in_proj_z "
     "in_proj_b in_proj_a in_proj_qkvz in_proj_ba "
     // Feed-forward
     "gate_proj up_proj down_proj gate_up_proj w1 w2 w3 fc1 fc2 fc_in fc_out dense dense_h_to_4h "
     "dense_4h_to_h c_fc wi wi_0 wi_1 Wi lin1 lin2 linear1 linear2 linear_fc1 linear_fc2 "
     "intermediate_dense output_dense input_linear output_linear pwconv1 pwconv2 reduction "
     // diffusers
     "to_q to_k to_v to_qkv to_out add_q_proj add_k_proj add_v_proj to_add_out proj_mlp "
     // llama.cpp
     "attn_q attn_k attn_v attn_qkv attn_output attn_q_a attn_q_b attn_kv_a_mqa attn_kv_b ffn_gate "
     "ffn_up ffn_down ffn_gate_shexp ffn_up_shexp ffn_down_shexp"},
    {Role::kHead,
     "lm_head embed_out output head decoder classifier score proj_out output_projection "
     "output_layer vocab_projector generator_lm_head qa_outputs"},
    {Role::kRouter, "gate router shared_expert_gate ffn_gate_inp"},
    {Role::kEmbedding,
     "embed_tokens word_embeddings position_embeddings position_embedding token_type_embeddings "
     "embed_positions token_embedding tok_embeddings shared wte wpe embed_in token_embd "
     "relative_attention_bias embed_tokens_per_layer"},
};

// Names such as `proj` and `net.2` mean a linear layer only below these modules.
constexpr std::string_view kLinearParents = "attn attention self_attn net";
// A linear layer below one of these belongs to the model's output, or chooses experts.
constexpr std::string_view kHeadModules =
    "lm_head cls classifier classification_head head pooler pred_layer";
constexpr std::string_view kRouterModules = "router gate";

// These are model types.
constexpr std::string_view kConv1DModels =
    "gpt2 gpt_sw3 openai_gpt imagegpt decision_transformer clvp clvp_decoder";
constexpr std::string_view kTransposedStacks = "gpt_oss llama4 llama4_text";
// Their loader joins `experts.0.gate_proj` and the like into the stacks.
constexpr std::string_view kJoinedStacks =
    "qwen2_moe qwen3_moe qwen3_next qwen3_5_moe_text deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe "
    "glm4_moe_lite glm_moe_dsa olmoe flex_olmo dots1 ernie4_5_moe hunyuan_v1_moe exaone_moe afmoe "
    "cohere2_moe solar_open";
constexpr std::string_view kRenamedLayers =
    "audio_spectrogram_transformer axk2 beit cohere_asr cohere_asr_v2 cosmos3_edge cosmos3_omni "
    "d_fine deepseek_v4 deit depth_pro dinov2 dinov2_with_registers exaone grounding_dino hy_v4 "
    "hy_v4_vl hyperclovax_vision_v2 ijepa lasr_ctc lfm3 lfm3_vl llava_onevision1_5 mask2former "
    "maskformer minicpm5_moe mm_grounding_dino nemotron_h_omni oneformer phimoe pixio rt_detr "
    "rt_detr_v2 segformer swin timesfm2_5 ultrabert ultravbert vision_encoder_decoder "
    "vision_text_dual_encoder vit vit_mae vit_msn vivit";
constexpr std::string_view kRebuiltLayers =
    "bailing_hybrid dots3_note ergo ernie4_5_vl_moe glm5_next glm5_next_text gte hrm_text ibert "
    "inkling2 inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model jina_embeddings_v3 "
    "kimi_k25 kimi_linear lara_mini minimax_m3_vl mistral_large4 molmo2 molmo3 nemo_speechlm "
    "nomic_bert olmo_hybrid ovis2_5 param2moe qianfan_ocr qwen4_exp_text radio rf_detr sapiens2 "
    "sarvam_moe step3p7 tipsv2 unlimited_ocr zamba zamba2";
// Their code for initial values reads `weight` during every load, and a packed layer has none.
constexpr std::string_view kWeightReaders =
    "altclip apertus1p5 blt bridgetower chinese_clip clap clipseg clvp conditional_detr cvt detr "
    "dinov3_vit emu3 eomt esm falcon falcon_mamba gpt_bigcode groupvit hiera kosmos_2 longt5 "
    "mamba mamba2 mgp_str mlcd mlcd_vision_model modernbert modernbert_decoder modernvbert mt5 "
    "musicgen_melody nanochat nemotron_h neomme owlv2 owlvit phi4_multimodal pix2struct pop2piano "
    "pvt pvt_v2 recurrent_gemma rwkv seggpt siglip siglip2 siglip2_text_model "
    "siglip2_vision_model siglip_text_model siglip_vision_model swiftformer swin2sr "
    "switch_transformers t5 timesformer udop umt5 videoprism vitdet vitpose vjepa2 xclip xlstm";

// A model type, and its tied head where that has no bias to show for it.
constexpr std::pair<std::string_view, std::string_view> kSilentHeads[] = {
    {"whisper moonshine moonshine_streaming cohere_asr", "proj_out"},
    {"biogpt trocr", "output_projection"},
    {"gpt_neox gpt_neox_japanese", "embed_out"},
    {"t5gemma t5gemma2", "lm_head.out_proj"},
    {"modernbert modernbert_decoder", "decoder"},
    {"fsmt", "model.decoder.output_projection"}};

// A layer, and the one that serving code joins it to.
constexpr std::pair<std::string_view, std::string_view> kFused[] = {
    {"k_proj v_proj", "q_proj"},
    {"kv_a_proj_with_mqa", "q_a_proj"},
    {"up_proj", "gate_proj"},
    {"w3", "w1"},
    {"wk wv", "wq"},
    {"in_proj_z", "in_proj_qkv"},
    {"in_proj_a", "in_proj_b"},
    {"wkv", "wq_a"}};

// A piece of a name in the file, and what transformers may put in its place.
constexpr std::pair<std::string_view, std::string_view> kLoadedPieces[] = {
    {"language_model.model.", "model.language_model."},
    {"language_model.lm_head", "lm_head"},
    {"model.layers.", "model.language_model.layers."},
    {"vision_tower.vision_model.", "model.vision_tower."},
    {"block_sparse_moe.", "mlp."},
    {"embed_out", "lm_head"}};

bool IsOfType(const ModelConfig& config, std::string_view types) {
  return Among(types, config.model_type) || Among(types, config.text_model_type);
}

bool IsNumber(std::string_view part) {
  return !part.empty() && part.find_first_not_of("0123456789") == std::string_view::npos;
}

bool IsBelow(std::string_view layer, std::string_view modules) {
  for (layer = ParentOf(layer); !layer.empty(); layer = ParentOf(layer)) {
    if (Among(modules, LastPart(layer))) return true;
  }
  return false;
}

bool IsStack(const Weight& weight) {
  if (weight.shape.size() != 3) return false;
  return weight.name.ends_with("experts.gate_up_proj") ||
         weight.name.ends_with("experts.down_proj") || weight.name.ends_with("_exps.weight");
}

Role RoleByName(std::string_view layer) {
  // diffusers numbers the members of a list, as in `to_out.0`.
  const bool numbered = IsNumber(LastPart(layer));
  const std::string_view own = LastPart(numbered ? ParentOf(layer) : layer);
  for (const auto& [role, names] : kLayerNames) {
    if (Among(names, own)) return role;
  }
  if (numbered) return own == "net" ? Role::kLinear : Role::kUnknown;
  std::string_view parent = ParentOf(layer);
  if (IsNumber(LastPart(parent))) parent = ParentOf(parent);
  return own == "proj" && Among(kLinearParents, LastPart(parent)) ? Role::kLinear : Role::kUnknown;
}

}  // namespace

std::string_view LastPart(std::string_view name) { return name.substr(name.rfind('.') + 1); }

std::string_view ParentOf(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

Role RoleOf(const ModelConfig& config, const Weight& weight) {
  if (IsStack(weight)) return Role::kExperts;
  if (weight.shape.size() != 2 || !weight.name.ends_with(".weight")) return Role::kUnknown;
  const std::string_view layer = ParentOf(weight.name);
  const std::string_view own = LastPart(layer);
  if (IsOfType(config, kConv1DModels) && Among("c_attn q_attn c_proj c_fc", own))
    return Role::kConv1D;
  const Role role = RoleByName(layer);
  if (role == Role::kEmbedding) return role;
  if (IsBelow(layer, kRouterModules)) return Role::kRouter;
  if (IsBelow(layer, kHeadModules)) return Role::kHead;
  // Inside a numbered block, a name such as `output` is not the model's head.
  if (role == Role::kHead && WithoutNumbers(layer) != layer) return Role::kUnknown;
  return role;
}

bool IsRoutedExpert(std::string_view layer) {
  const std::string_view expert = ParentOf(layer);
  return IsNumber(LastPart(expert)) && LastPart(ParentOf(expert)) == "experts";
}

std::string WithoutNumbers(std::string_view name) {
  std::string pattern;
  for (size_t start = 0; start <= name.size();) {
    const size_t end = std::min(name.find('.', start), name.size());
    const std::string_view part = name.substr(start, end - start);
    if (start > 0) pattern += '.';
    pattern += IsNumber(part) ? "*" : part;
    start = end + 1;
  }
  return pattern;
}

bool StacksOnlyFloats(const ModelConfig& config) { return IsOfType(config, "llama4 llama4_text"); }

Renaming RenamingOf(const ModelConfig& config) {
  if (IsOfType(config, kRebuiltLayers)) return Renaming::kRebuilt;
  if (IsOfType(config, kRenamedLayers)) return Renaming::kLayers;
  const bool plain =
      config.architecture.ends_with("ForCausalLM") && config.model_type == config.text_model_type;
  return plain || config.architecture.empty() ? Renaming::kNone : Renaming::kPrefixes;
}

bool LoadsOnlyUnpacked(const ModelConfig& config, std::string_view layer) {
  if (IsOfType(config, kRenamedLayers) || IsOfType(config, kWeightReaders)) return true;
  const auto is_in_layer = [&](const char* word) { return layer.find(word) != layer.npos; };
  const auto is_affected = [](const std::string& type) {
    return Among(kRenamedLayers, type) || Among(kWeightReaders, type);
  };
  return std::ranges::any_of(config.part_types, is_affected) &&
         std::ranges::any_of(std::array{"vision", "visual", "image", "audio", "encoder"},
                             is_in_layer);
}

std::vector<std::string> LoadedNames(const std::string& layer) {
  std::vector<std::string> names = {layer, "model." + layer};
  for (const auto& [stored, loaded] : kLoadedPieces) {
    const size_t at = layer.find(stored);
    if (at != std::string::npos)
      names.push_back(std::string(layer).replace(at, stored.size(), loaded));
  }
  return names;
}

std::vector<std::string> TiedHeads(const Checkpoint& model) {
  std::set<std::string_view> layers;
  std::set<std::string_view> modules;
  bool has_head = false;
  for (const Weight& weight : model.weights) {
    if (!weight.name.ends_with(".weight")) continue;
    layers.insert(ParentOf(weight.name));
    modules.insert(ParentOf(ParentOf(weight.name)));
    has_head |= RoleOf(model.config, weight) == Role::kHead;
  }
  std::set<std::string> heads;
  // A tied head leaves its bias behind. BERT keeps that bias in the module around its `decoder`.
  for (const Weight& weight : model.weights) {
    const std::string owner(ParentOf(weight.name));
    if (!weight.name.ends_with(".bias") || layers.contains(owner)) continue;
    const bool wraps = modules.contains(owner) || modules.contains(owner + ".transform");
    if (wraps && (owner.ends_with("predictions") || owner.ends_with("lm_head"))) {
      heads.insert(owner + ".decoder");
    } else if (!wraps && (RoleByName(owner) == Role::kHead || IsBelow(owner, kHeadModules) ||
                          owner == "lm_loss")) {
      heads.insert(owner);
    }
  }
  for (const auto& [types, head] : kSilentHeads) {
    if (IsOfType(model.config, types)) heads.emplace(head);
  }
  if (heads.empty() && !has_head && model.config.architecture.ends_with("ForCausalLM"))
    heads.emplace("lm_head");
  std::erase_if(heads, [&](const std::string& head) { return layers.contains(head); });
  return {heads.begin(), heads.end()};
}

}  // namespace fpemu::checkpoint

namespace fpemu {

bool IsTransposedInFloats(const Checkpoint& source, const Weight& weight) {
  return checkpoint::IsOfType(source.config, checkpoint::kTransposedStacks) &&
         checkpoint::IsStack(weight) && weight.name.ends_with("_proj");
}

Weight WithKLast(const Checkpoint& source, Weight weight) {
  if (weight.scheme || !IsTransposedInFloats(source, weight)) return weight;
  weight.data.tensor = Transposed(weight.data.tensor);
  weight.shape = weight.data.shape = weight.data.tensor.shape;
  weight.stored_transposed = true;
  return weight;
}

std::vector<Weight> SplitExperts(const Checkpoint& source, const Weight& stack) {
  const bool splits = checkpoint::StacksOnlyFloats(source.config) ||
                      checkpoint::IsOfType(source.config, checkpoint::kJoinedStacks);
  const bool in_tiles = stack.scheme && !stack.format;
  if (!splits || in_tiles || !checkpoint::IsStack(stack) || !stack.name.ends_with("_proj"))
    return {};
  const Weight whole =
      checkpoint::WithoutLayouts(stack.stored_transposed ? stack : WithKLast(source, stack));
  const bool gated = stack.name.ends_with("gate_up_proj");
  if (ItemCount(whole.shape) == 0 || (gated && whole.shape[1] % 2 != 0)) return {};
  const int64_t rows = whole.shape[1] / (gated ? 2 : 1);
  std::vector<Weight> layers;
  for (int64_t expert = 0; expert < whole.shape[0]; ++expert) {
    const auto add = [&](std::string_view own, int64_t first_row) {
      Weight& layer = layers.emplace_back(
          checkpoint::RowsOf(checkpoint::MatrixOf(whole, expert), first_row, rows));
      layer.name = std::string(checkpoint::ParentOf(stack.name)) + "." + std::to_string(expert) +
                   "." + std::string(own) + ".weight";
      layer.stored_transposed = false;
    };
    add(gated ? "gate_proj" : "down_proj", 0);
    if (gated) add("up_proj", rows);
  }
  return layers;
}

std::string LayerName(const std::string& weight_name) {
  return weight_name.substr(0, weight_name.size() - (weight_name.ends_with(".weight") ? 7 : 0));
}

std::string FusedName(const std::string& weight_name) {
  std::string layer = LayerName(weight_name);
  const size_t start = layer.rfind('.') + 1;
  for (const auto& [members, leader] : checkpoint::kFused) {
    if (checkpoint::Among(members, checkpoint::LastPart(layer)))
      return layer.substr(0, start).append(leader);
  }
  return layer;
}

}  // namespace fpemu
