// The calls to llama.cpp that take its structs. gate compiles this against the build's own headers.
#include "llama.h"

struct llama_context *gate_open(const char *path, ggml_backend_dev_t device, int threads,
                                ggml_backend_sched_eval_callback on_node) {
    static ggml_backend_dev_t devices[2];
    devices[0] = device;  // none, for the CPU
    llama_backend_init();
    struct llama_model_params model_params = llama_model_default_params();
    model_params.devices = devices;
    model_params.n_gpu_layers = device ? 999 : 0;
    struct llama_model *model = llama_model_load_from_file(path, model_params);
    if (!model) return NULL;
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = 256;
    params.n_threads = params.n_threads_batch = threads;
    params.cb_eval = on_node;
    return llama_init_from_model(model, params);
}

// A model with no tokenizer gets the text's bytes.
int gate_tokenize(struct llama_context *context, const char *text, int length, llama_token *tokens) {
    const struct llama_vocab *vocab = llama_model_get_vocab(llama_get_model(context));
    if (llama_vocab_type(vocab) != LLAMA_VOCAB_TYPE_NONE)
        return llama_tokenize(vocab, text, length, tokens, length, true, false);
    for (int i = 0; i < length; i++) tokens[i] = text[i] % llama_vocab_n_tokens(vocab);
    return length;
}

int gate_decode(struct llama_context *context, llama_token *tokens, int count) {
    return llama_decode(context, llama_batch_get_one(tokens, count));
}
