package tokenizer

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// The numbers of the fields and enums in SentencePiece's ModelProto.
const (
	modelPieces, modelTrainer, modelNormalizer = 1, 2, 3
	pieceText, pieceScore, pieceType           = 1, 2, 3

	trainerModelType, trainerSpaceAsSuffix, trainerByteFallback = 3, 24, 35

	normalizerCharsmap, normalizerDummyPrefix, normalizerTrimsSpaces, normalizerEscapesSpaces = 2, 3, 4, 5

	normalPiece, unknownPiece, controlPiece, userDefinedPiece, unusedPiece = 1, 2, 3, 4, 5
	unigramModel, bpeModel                                                 = 1, 2
)

// trainerTokens locates the id and the default id of each special token in the trainer's message.
var trainerTokens = map[string]struct {
	field     protowire.Number
	defaultID int32
}{"unk_token": {40, 0}, "bos_token": {41, 1}, "eos_token": {42, 2}}

// isSentencePiece tells a ModelProto, which starts with the tags of its first piece, from tiktoken's lines of base64.
func isSentencePiece(content []byte) bool {
	return len(content) > 2 && content[0] == '\n' && content[2] == '\n'
}

// piece is an entry of a SentencePiece vocabulary.
type piece struct {
	text  string
	score float32
	kind  int32
}

// readSentencePiece reads a tokenizer.model so that it gives the ids of the sentencepiece library. transformers'
// conversion does not: it drops the dummy prefix and the scores of BPE.
func (d *definition) readSentencePiece(content []byte, c *config) error {
	model, err := decodeProto(content)
	if err != nil {
		return err
	}
	trainer, trainerErr := decodeProto(model.last(modelTrainer))
	normalizer, normalizerErr := decodeProto(model.last(modelNormalizer))
	pieces, piecesErr := decodePieces(model[modelPieces])
	if err := cmp.Or(trainerErr, normalizerErr, piecesErr); err != nil {
		return err
	}
	unknownID := slices.IndexFunc(pieces, func(p piece) bool { return p.kind == unknownPiece })
	modelType := trainer.number(trainerModelType, unigramModel)
	switch {
	case model[modelTrainer] == nil || model[modelNormalizer] == nil || unknownID < 0:
		return errDamagedProto
	case modelType != unigramModel && modelType != bpeModel:
		return unsupported("a SentencePiece model of words or characters")
	case trainer.number(trainerSpaceAsSuffix, 0) != 0:
		return unsupported("treat_whitespace_as_suffix")
	case slices.ContainsFunc(pieces, func(p piece) bool { return p.kind == unusedPiece }):
		return unsupported("a SentencePiece vocabulary with pieces of the type UNUSED")
	}
	if d.sentencePiece, err = newSentencePieceNormalizer(normalizer, c); err != nil {
		return err
	}
	c.setDefaults(specialPieces(trainer, pieces))
	d.setPieces(pieces, c.AddedByID, modelType == bpeModel)
	d.model.bpeOptions = bpeOptions{
		unknown: &pieces[unknownID].text, fuseUnknown: true, byteFallback: trainer.number(trainerByteFallback, 0) != 0,
	}
	if c.className() == t5Class {
		d.addSentinels(*cmp.Or(c.ExtraIDs, new(uint16(100))))
	}
	if modelType == bpeModel {
		return d.model.deriveMerges(rankByScore(pieces))
	}
	d.model.setPieceScores(pieces, int32(unknownID))
	return nil
}

func decodePieces(messages [][]byte) ([]piece, error) {
	pieces := make([]piece, len(messages))
	for id, message := range messages {
		fields, err := decodeProto(message)
		bits, _ := protowire.ConsumeFixed32(fields.last(pieceScore)) // 0 if there is none
		score := math.Float32frombits(bits)
		pieces[id] = piece{string(fields.last(pieceText)), score, fields.number(pieceType, normalPiece)}
		if err != nil || pieces[id].text == "" || math.IsNaN(float64(score)) || math.IsInf(float64(score), 0) {
			return nil, fmt.Errorf("%w: piece %d is invalid", errDamagedProto, id)
		}
	}
	return pieces, nil
}

// specialPieces returns the text of the special tokens that the model was trained with, by name.
func specialPieces(trainer protoMessage, pieces []piece) map[string]string {
	tokens := map[string]string{}
	for name, token := range trainerTokens {
		if id := int(trainer.number(token.field, token.defaultID)); 0 <= id && id < len(pieces) {
			tokens[name] = pieces[id].text
		}
	}
	return tokens
}

// setPieces sets the vocabulary. A reserved piece takes the name that a fine-tune has configured for its id.
// Unlike in the library, control pieces such as <s> are found in text, because chat templates write them there.
func (d *definition) setPieces(pieces []piece, configured map[int]addedToken, isBPE bool) {
	isPiece := make(map[string]bool, len(pieces))
	for _, p := range pieces {
		isPiece[p.text] = true
	}
	texts := make([]string, len(pieces))
	for id := range pieces {
		p := &pieces[id]
		if name := configured[id].Content; name != "" && !isPiece[name] {
			p.text, p.kind = name, controlPiece
		}
		texts[id] = p.text
		token := addedToken{Content: p.text, Special: p.kind == controlPiece, id: int32(id)}
		switch p.kind {
		case controlPiece:
			d.added = append(d.added, token)
		case userDefinedPiece:
			d.sentencePiece.symbols.insert(p.text, token)
			if isBPE { // which never merges them. Unigram gives them high scores instead.
				d.symbols = append(d.symbols, token)
			}
		}
	}
	d.model.setTokens(texts)
}

// addSentinels adds T5's tokens, which are numbered from the end of the vocabulary.
func (d *definition) addSentinels(count uint16) {
	for number := int(count) - 1; number >= 0; number-- {
		d.added = append(d.added, addedToken{Content: fmt.Sprintf("<extra_id_%d>", number), Special: true})
	}
}

// rankByScore orders the pieces that BPE can make, the highest score first. Equal scores share a rank.
func rankByScore(pieces []piece) []rankedToken {
	normal := slices.DeleteFunc(slices.Clone(pieces), func(p piece) bool { return p.kind != normalPiece })
	slices.SortStableFunc(normal, func(a, b piece) int { return cmp.Compare(b.score, a.score) })
	ranked := make([]rankedToken, len(normal))
	for i, p := range normal {
		ranked[i] = rankedToken{p.text, int32(i)}
		if i > 0 && p.score == normal[i-1].score {
			ranked[i].rank = ranked[i-1].rank
		}
	}
	return ranked
}

// setPieceScores makes a Unigram model in which only normal and user-defined pieces can be chosen.
func (s *modelSection) setPieceScores(pieces []piece, unknownID int32) {
	s.unknownID, s.sumsInFloat32 = &unknownID, true
	for _, p := range pieces {
		score := math.Inf(-1)
		switch p.kind {
		case normalPiece:
			score = float64(p.score)
		case userDefinedPiece:
			score = float64(float32(0.1 * float64(len(p.text)-1)))
		}
		s.scores = append(s.scores, score)
	}
}
