# The encoders that clstune chooses from. For each language the smallest comes first, so that a model exists early,
# and then the likeliest best, in case time runs out.
#
# languages    ISO 639 codes, or `many`
# embeds       whether it was trained to give sentence vectors
# prefix       the text that it wants before every input
# signature    the first weights of its embeddings' norm, by which a copy under another name is known
- {name: sentence-transformers/all-MiniLM-L6-v2, languages: [en], embeds: true}
- {name: intfloat/e5-base-v2, languages: [en], prefix: "query: ", signature: [0.9141, 0.8701, 0.8345, 0.8521]}
- {name: sentence-transformers/all-mpnet-base-v2, languages: [en], embeds: true}
- {name: intfloat/e5-small-v2, languages: [en], prefix: "query: ", signature: [0.5918, 0.5659, 0.6284, 0.6230]}
- {name: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2, languages: many, embeds: true}
- {name: google-bert/bert-base-chinese, languages: [zh, wuu, yue]}
- {name: deepset/gbert-base, languages: [de]}
- {name: sentence-transformers/paraphrase-multilingual-mpnet-base-v2, languages: many, embeds: true}
- {name: FacebookAI/xlm-roberta-base, languages: many}
