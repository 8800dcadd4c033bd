//go:build cuda

package cuda

import (
	"gorgonia.org/cu"

	"github.com/requant-project/requant/tensor"
)

// rowArgs is the twin of RowArgs in kernels/rows.cu.
type rowArgs struct {
	result, x, other array
	lseX, lseOther   cu.DevicePtr
	rows, n          int
	epsilon          float64
}

// launchRows gives each row of x a block. The other views are those that the kernel walks along with x.
func (b *backend) launchRows(name string, args rowArgs, x tensor.View, others ...tensor.View) {
	args.x, args.rows, args.n = b.array(x), x.Shape[0], x.Shape[1]
	width := widthFor(args.n, append(others, x)...)
	launch(b, kernel{"rows", name}.wide(width), args.rows, teamFor(args.n/width), &args)
}

func (b *backend) RMSNorm(dst, x, weight tensor.View, epsilon float64) {
	b.launchRows("rms_norm", rowArgs{result: b.array(dst), other: b.array(weight), epsilon: epsilon}, x, dst, weight)
}

func (b *backend) Softmax(dst, x tensor.View) {
	b.launchRows("softmax", rowArgs{result: b.array(dst)}, x, dst)
}

func (b *backend) LogSumExp(lse, x tensor.View) {
	b.launchRows("log_sum_exp", rowArgs{result: b.array(lse)}, x)
}

func (b *backend) KL(kl, p, q, lseP, lseQ tensor.View) {
	args := rowArgs{result: b.array(kl), other: b.array(q), lseX: b.start(lseP), lseOther: b.start(lseQ)}
	b.launchRows("kl", args, p, q)
}

func (b *backend) SwiGLU(dst, gate, up tensor.View) {
	b.launchMapping("swiglu", b.newMapping(dst, gate, up))
}

func (b *backend) RoPE(dst, x, cos, sin tensor.View) {
	pairs := x.Shape[3] / 2
	half := func(v tensor.View, which int) tensor.View { return narrowed(v, 3, which*pairs, pairs) }
	perToken := func(table tensor.View) tensor.View {
		table.Strides = []int{0, pairs, 0, 1}
		return table
	}
	operands := b.newMapping(half(dst, 0), half(dst, 1), half(x, 0), half(x, 1), perToken(cos), perToken(sin))
	b.launchMapping("rope", operands)
}
