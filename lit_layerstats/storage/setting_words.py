"""The words by which the name or the text of a hyperparameter is known to be harmless, or to be private."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A name that ends in one of these holds a count or a size.
QUANTITIES = _words(
    """
    batch batches bins blocks buckets budget capacity channels classes count decay depth dim dimension dims dropout embd
    embeddings epoch epochs eps examples experts factor features filters fraction freq frequency groups heads height
    hidden horizon inner interval iter iterations iters labels layers len length lengths limit lr max milestones min
    momentum neurons params patience period positions prob rank rate ratio resolution samples scale seed seeds shape
    size sizes step steps stride temperature theta threshold timeout timesteps units vocab warmup weight weights width
    widths window workers
    """
)
# So does a name that begins with one of these.
COUNTING = _words("d dim max min n nb num top total")

# A name that ends in one of these holds a choice among the parts of a model or of its training.
CHOICES = _words(
    """
    act activation aggregation algo algorithm arch architecture architectures attention attn augmentation backbone
    backend criterion dataset decoder device dtype encoder head init initializer loss metric model module modules
    monitor net nonlinearity norm normalization objective optim optimiser optimizer pool pooler pooling precision
    reduction sampler schedule scheduler solver strategy task tokenizer transform variant
    """
)
# These may follow such a word, as in `model_name_or_path`. Alone they say nothing: a password has a `name` too.
QUALIFIERS = _words("class cls fn func function id impl implementation kind method mode name or path target type")

# Nothing is kept under a name with one of these, at any depth.
PRIVATE = _words(
    """
    account argv auth authentication authorization bearer cert certificate cookie cookies cred credentials creds cvc cvv
    dsn email environ iban jwt licence license login logins mfa oauth otp passcode passwd password passwords phone pin
    pincode pins pw pwd secrets signature ssn totp username vault webhook
    """
)
# The same, also inside a longer word.
PRIVATE_PARTS = (
    "accesskey",
    "accesstoken",
    "apikey",
    "authtoken",
    "credential",
    "passphrase",
    "passw",
    "privatekey",
    "secret",
)
# These are private too, unless the name goes on to a quantity or a choice, as in `num_key_value_heads`.
AMBIGUOUS = _words(
    "access api card code codes env ghp header headers hf key keys pass private salt session sk token tokens user users"
)

_PARTS = """
    absolute ada adaln adapter adaptive alibi attentions average avg batchnorm bias bidirectional bilinear block
    bottleneck causal cell classifier cnn concat conv cross dense depthwise discriminator dora down eager elu emb embed
    embedding expert fc feed feedforward ff ffn flash flex forward full gan gate gated gaussian geglu gelu generator glu
    gnn gqa graph group groupnorm gru hard hardswish identity instance intermediate kernel kv layer layernorm leaky
    leakyrelu learned linear lm ln logit logits lora lstm mask masked mish mixer mixture mlp moe multi nn norms patch
    position positional post pre prelu proj projection qk qkv query quick relative relu residual rms rmsnorm rnn rope
    rotary router sdpa selu sequential shared sigmoid silu sinusoidal sliding softmax softplus sparse spectral swiglu
    swish tanh tower transformer unet up vae value
"""
_TRAINING = """
    accumulate accumulation adadelta adafactor adagrad adam adamax adamw alpha amp amsgrad annealing aug augment auto
    aux bce beta betas binary capturable categorical ce centered checkpoint checkpointing classification clip clipping
    coef constant contrastive cos cosine ctc cutmix cycle cyclic dampening decoupled delta dice differentiable dpo drop
    early ema entropy epsilon eval evaluation exponential finetune focal foreach freeze frozen fused gamma glorot grad
    gradient grpo hinge huber initial inverse kaiming kl label lamb lambda lars lbfgs learning lion mae maximize mixup
    mlm mse muon nadam nesterov nll noise normal onecycle orthogonal penalty plateau poly polynomial ppo pretrain
    pretrained radam reduce reg regression regularization restarts rmsprop sft sgd shampoo shuffle sigma smooth
    smoothing sqrt stopping tau train trainer training trunc uniform val valid validation xavier
"""
_RUNNING = """
    accelerator bf bfloat bit bnb bool bytes cache callbacks compile cpu cuda dataloader ddp deepspeed deterministic
    devices dict distributed double dp fabric float fork fp fsdp gloo gpu gpus half inductor inf int lightning list
    loader memory mixed mps nan nccl nf nodes object offload paged parallel pytorch quant quantization shard sharded
    spawn stage str tensor tf torch torchvision tpu transformers tuple uint world xla
"""
_MODELS_AND_DATA = """
    albert bart bert cased cifar coco convnext deberta deit densenet diffusion distilbert distilgpt efficientnet face
    facebook gemma google gpt hugging imagenet instruct llama mamba meta microsoft mistral mixtral mnist mobilenet neox
    openai qwen resnet resnext roberta smol swin uncased vgg vit wikitext
"""
_PLAIN = """
    acc accuracy across add after all and args at audio base baseline before begin best bos by cfg conf config context
    copy custom data default dir disabled enabled end eos every extra false fast file final first fixed fold folder for
    from global high host hparams hub ids idx image img in include index input is kwargs large last left level local log
    logging low mean medium mini multiprocessing new no none note notes null of off on only opt options out output pad
    padding passive per port power project random replica repo right root run save seen sep seq sequence set settings
    single small special split standard start std sum suppress text tie tiny to true uri url use version vision wandb
    warning with word xl yes zero zeros
"""
# Text that is made of these words is harmless under any name that isn't private.
KNOWN = QUANTITIES | COUNTING | CHOICES | QUALIFIERS | _words(_PARTS + _TRAINING + _RUNNING + _MODELS_AND_DATA + _PLAIN)
