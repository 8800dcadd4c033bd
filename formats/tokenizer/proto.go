package tokenizer

import (
	"errors"
	"fmt"

	"google.golang.org/protobuf/encoding/protowire"
)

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
