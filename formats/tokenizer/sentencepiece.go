package tokenizer

import (
	"errors"
	"fmt"
	"math"

	"google.golang.org/protobuf/encoding/protowire"
)

// The numbers of the fields and enums in SentencePiece's ModelProto.
const (
	modelPieces, modelTrainer, modelNormalizer = 1, 2, 3
	pieceText, pieceScore, pieceType           = 1, 2, 3
	trainerModelType, trainerByteFallback      = 3, 35
	normalizerCharsmap                         = 2

	controlPiece, userDefinedPiece = 3, 4
	unigramModel                   = 1
)

// trainerTokens locates the id and the text of each special token in the trainer's message.
var trainerTokens = map[string]struct {
	idField, textField protowire.Number
	defaultText        string
}{"unk_token": {40, 45, "<unk>"}, "bos_token": {41, 46, "<s>"}, "eos_token": {42, 47, "</s>"}}

// isSentencePiece tells a ModelProto, which starts with the tags of its first piece, from tiktoken's lines of base64.
func isSentencePiece(content []byte) bool {
	return len(content) > 2 && content[0] == '\n' && content[2] == '\n'
}

// readSentencePiece converts a tokenizer.model as transformers does: merges rank by the id of their result.
func (d *definition) readSentencePiece(content []byte, c *config) error {
	model, err := decodeProto(content)
	if err != nil {
		return err
	}
	trainer, trainerErr := decodeProto(model.last(modelTrainer))
	normalizer, normalizerErr := decodeProto(model.last(modelNormalizer))
	pieces, piecesErr := decodePieces(model[modelPieces])
	if err := errors.Join(trainerErr, normalizerErr, piecesErr); err != nil {
		return err
	}
	if model[modelTrainer] == nil {
		return errDamagedProto
	}
	c.fallbackExtra = pieces.symbols
	isGeneric := c.chooseClass("") == nil
	if isGeneric {
		d.setSentencePieceSteps(trainer, normalizer, c)
	}
	// Each class is BPE, whatever the file was trained as.
	if isGeneric && trainer.number(trainerModelType, unigramModel) == unigramModel {
		d.model.scores, d.model.unknownID = pieces.scores, new(trainer.number(trainerTokens["unk_token"].idField, 0))
	} else if err := d.model.deriveMerges(pieces.texts, false); err != nil {
		return err
	}
	if isGeneric {
		renamePlaceholders(pieces.texts, c.AddedByID)
	}
	d.model.setTokens(pieces.texts)
	return nil
}

// pieceList is in the order of the ids.
type pieceList struct {
	texts   []string
	scores  []float64
	symbols []addedToken // the pieces that are matched whole
}

func decodePieces(messages [][]byte) (pieces pieceList, err error) {
	for _, message := range messages {
		piece, err := decodeProto(message)
		if err != nil {
			return pieceList{}, err
		}
		text, kind := string(piece.last(pieceText)), piece.number(pieceType, 0)
		score, _ := protowire.ConsumeFixed32(piece.last(pieceScore)) // 0 if there is none
		pieces.texts = append(pieces.texts, text)
		pieces.scores = append(pieces.scores, float64(math.Float32frombits(score)))
		if kind == controlPiece || kind == userDefinedPiece {
			pieces.symbols = append(pieces.symbols, addedToken{Content: text, Special: kind == controlPiece})
		}
	}
	return pieces, nil
}

func (d *definition) setSentencePieceSteps(trainer, normalizer protoMessage, c *config) {
	tokens := map[string]string{}
	for name, fields := range trainerTokens {
		if trainer.number(fields.idField, 0) < 0 {
			continue
		}
		tokens[name] = fields.defaultText
		if text := trainer.last(fields.textField); len(text) > 0 {
			tokens[name] = string(text)
		}
	}
	c.setDefaults(tokens)
	if table := normalizer.last(normalizerCharsmap); len(table) > 0 {
		d.normalizers = []component{{Type: "Precompiled", Charsmap: table}}
	}
	d.normalizers = append(d.normalizers, markSpaces())
	d.model.bpeOptions = bpeOptions{
		unknown: new(tokens["unk_token"]), fuseUnknown: true, byteFallback: trainer.number(trainerByteFallback, 0) != 0,
	}
}

// renamePlaceholders gives reserved pieces the names that a fine-tune has configured for their ids.
func renamePlaceholders(pieces []string, added map[int]addedToken) {
	isPiece := make(map[string]bool, len(pieces))
	for _, piece := range pieces {
		isPiece[piece] = true
	}
	for id, token := range added {
		if 0 <= id && id < len(pieces) && !isPiece[token.Content] {
			pieces[id] = token.Content
		}
	}
}

// protoMessage holds each field's values: the content of a string or a message, or else the encoded number.
type protoMessage map[protowire.Number][][]byte

var errDamagedProto = errors.New("the SentencePiece model is damaged or cut short")

func decodeProto(content []byte) (protoMessage, error) {
	message := protoMessage{}
	for len(content) > 0 {
		field, kind, length := protowire.ConsumeField(content)
		if length < 0 {
			return nil, fmt.Errorf("%w: %w", errDamagedProto, protowire.ParseError(length))
		}
		value := content[protowire.SizeTag(field):length]
		if kind == protowire.BytesType {
			value, _ = protowire.ConsumeBytes(value)
		}
		message[field] = append(message[field], value)
		content = content[length:]
	}
	return message, nil
}

func (m protoMessage) last(field protowire.Number) []byte {
	if values := m[field]; len(values) > 0 {
		return values[len(values)-1]
	}
	return nil
}

func (m protoMessage) number(field protowire.Number, fallback int32) int32 {
	if value, length := protowire.ConsumeVarint(m.last(field)); length > 0 {
		return int32(value)
	}
	return fallback
}
