import pytest
import torch

WORDS = ["<pad>", "<unk>", "cat", "dog", "fish", "NA", "é", ",", '"', ";", *map(str, range(100))]


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny BERT whose tokenizer knows these words and numbers."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("encoder")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>", model_max_length=32
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(1)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    return str(folder)
